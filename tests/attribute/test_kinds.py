"""Libraries' names for kernels."""

import pytest

from tracemerge.attribute.kinds import kind_of

NAMES = {
    "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT": ("tensor_product", "half"),
    "sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize128x128x8_stage3_ffma_aligna4": ("plain_product", "single"),
    "void cutlass::Kernel2<cutlass_80_tensorop_d884gemm_64x64_16x4_nn_align1>(T1::Params)": (
        "tensor_product",
        "double",
    ),
    "Cijk_Ailk_Bljk_BBS_BH_MT256x128x32_MI32x32x8x1": ("tensor_product", "half"),
    "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, cutlass::bfloat16_t>>()": ("attention", "half"),
    "void at::native::vectorized_elementwise_kernel<4, CUDAFunctor_add<float>>()": ("contiguous_elementwise", "single"),
    "memcpy HtoD": ("host_copy", "other"),
    "advance(int)": ("other", "other"),
}


@pytest.mark.parametrize(("name", "kind"), NAMES.items())
def test_a_name_gives_the_operation_and_the_precision(name, kind):
    assert (kind_of(name, "operation"), kind_of(name, "precision")) == kind
