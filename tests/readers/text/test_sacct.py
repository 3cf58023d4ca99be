import pytest

from tests.support.tables import saved
from tracemerge.model.errors import TracemergeError
from tracemerge.readers.source import peek
from tracemerge.readers.text import sacct

CLEAN = "JobIDRaw|JobName|ElapsedRaw|NNodes|ConsumedEnergyRaw\n7|a|93620|3|1500000\n7.0|b|10|2|\n8|c|20|1|10250\n"
ALIGNED = """\
JobID         JobName    Elapsed   NNodes ConsumedEnergy
------------ -------- ---------- -------- --------------
7                 a b 1-02:00:20        3          1.50M
7.0                 b   00:00:10        2
8                          00:20        1         10.25K
"""


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        ALIGNED,
        "$ sacct -j 7,8\n" + ALIGNED.replace("\n", "\r\n"),
        *(CLEAN.replace("|", separator) for separator in ",;\t"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "|\n"),
        CLEAN.replace("|a|", "|a|b|"),
        CLEAN.replace("Raw", " Raw").replace("JobID", "Job ID"),
        CLEAN.replace("1500000", "1,500,000").replace("10250", "10,250"),
        f"```\n{CLEAN}||||\nTotal||93650|6|1510250\n```\n",
    ],
)
def test_spellings_give_the_same_jobs(content):
    path = saved(content)
    assert sacct.recognises(peek(path))
    found = {name: (job.energy_j, job.elapsed_s, job.nodes) for name, job in sacct.read_jobs(path)[0].items()}
    assert found == {"7": (1.5e6, 93620, 3), "8": (10250, 20, 1)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("10250", "lots"), "line 4: 'lots'"),
        (ALIGNED.replace("00:20 ", "0:2:x "), "is not a duration"),
        ("JobID|State\n7|COMPLETED\n", "no ConsumedEnergy"),
        ("JobID|ConsumedEnergy\n7.0|5\n", "1 step and no job"),
    ],
)
def test_refusals_name_the_cause(content, cause):
    with pytest.raises(TracemergeError, match=cause):
        sacct.read_jobs(saved(content))


@pytest.mark.parametrize("above", ["time_s,jobid,state,power_w", "JobID: 7  State: RUNNING\ntime_s,a,b,power_w"])
def test_a_power_log_may_name_its_job(above):
    assert not sacct.recognises(peek(saved(f"{above}\n1,7,R,70\n")))
