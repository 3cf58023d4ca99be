"""The rules of advice, one for each code. A rule recognises a waste and states its remedy as a change to the schedule.

It knows nothing of joules: the model predicts those. To add a rule, write its function and list it here.
"""

from collections.abc import Callable, Iterator

from tracemerge.savings.model import Model
from tracemerge.savings.program import Program
from tracemerge.savings.rules import fusion, units, waits
from tracemerge.savings.rules.finding import Finding

# Each one's name is its code.
_RULES: tuple[Callable[[Program], Finding | None], ...] = (
    fusion.unfused_elementwise,
    fusion.unfused_optimizer,
    fusion.unfused_attention,
    fusion.recomputation,
    units.full_precision_products,
    units.small_batch,
    units.tiny_kernels,
    waits.needless_fences,
    waits.transfers,
)


def findings(model: Model) -> Iterator[tuple[str, Finding]]:
    """Yield the code and the finding of each rule that applies."""
    found = {rule.__name__: rule(model.program) for rule in _RULES}
    found["gpu_waits"] = waits.gpu_waits(model)  # it asks the model which of its remedies to name
    yield from ((code, finding) for code, finding in found.items() if finding)
