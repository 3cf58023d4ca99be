"""Hardware counters: what readers call them."""

SEPARATOR = "\x1f"  # between the nested ranges in a capture's `region`, the outermost first
DURATION = "gpu__time_duration.sum"
# Floating-point operations outside the tensor cores, from the instructions that do them. A fused one does two.
FLOPS = {
    f"{name}_flop": {
        f"smsp__sass_thread_inst_executed_op_{letter}{operation}_pred_on.sum": weight
        for operation, weight in (("add", 1), ("mul", 1), ("fma", 2))
    }
    for name, letter in (("fp32", "f"), ("fp64", "d"))
}
# Only some chips, such as the B200, have instructions that work on a pair of values.
PAIRED_FLOPS = {metric.replace("_pred_on", "2_pred_on"): 2 * weight for metric, weight in FLOPS["fp32_flop"].items()}
