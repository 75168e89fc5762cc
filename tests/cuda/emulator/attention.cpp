// An H100's choice among the attention kernels, with which torch's own scaled_dot_product_attention calls them.

#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/native/transformers/sdp_utils_cpp.h>

#include <cstring>

using at::SDPBackend;

static bool can_use(SDPBackend backend, const sdp::sdp_params& call) {
  auto& settings = at::globalContext();
  if (backend == SDPBackend::math) return settings.userEnabledMathSDP();
  if (!sdp::check_tensor_shapes(call, false) || !sdp::check_nonzero_sequence_lengths_dense(call, false)) return false;
  const auto &q = call.query, &k = call.key, &v = call.value;
  bool is_half = q.scalar_type() == at::kHalf || q.scalar_type() == at::kBFloat16;
  bool is_aligned = q.sym_size(3) * q.element_size() % 16 == 0 && v.sym_size(3) * v.element_size() % 16 == 0;
  switch (backend) {
    case SDPBackend::flash_attention:
      return settings.userEnabledFlashSDP() && is_half && !call.attn_mask && q.sym_size(3) <= 256 &&
             q.sym_size(3) == k.sym_size(3) && q.sym_size(3) == v.sym_size(3) &&
             (!call.is_causal || q.sym_size(2) == k.sym_size(2)) &&
             sdp::check_batch_size_and_num_heads_dense<true>(call, false) &&
             sdp::check_last_dim_stride_equals_1_dense<true>(call, false);
    case SDPBackend::efficient_attention:
      return settings.userEnabledMemEfficientSDP() && (is_half || q.scalar_type() == at::kFloat) && is_aligned &&
             q.sym_size(3) == k.sym_size(3) && sdp::check_batch_size_and_num_heads_dense<false>(call, false) &&
             sdp::check_last_dim_stride_equals_1_dense<false>(call, false);
    case SDPBackend::cudnn_attention:
      return settings.userEnabledCuDNNSDP() && is_half && is_aligned && q.sym_size(3) <= 128 &&
             v.sym_size(3) <= 128 && k.sym_size(2) > 1 &&
             (!settings.deterministicAlgorithms() || settings.deterministicAlgorithmsWarnOnly()) &&
             sdp::check_attn_mask_shape(call, false) &&
             sdp::check_batch_size_and_num_heads_dense<true, false>(call, false) &&
             sdp::check_last_dim_stride_equals_1_dense<true>(call, false);
    default:
      return false;
  }
}

static int64_t choose_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                const std::optional<at::Tensor>& mask, double rate, bool causal,
                                std::optional<double>, bool grouped) {
  auto order = at::globalContext().sDPPriorityOrder();
  // On an H100, torch puts cuDNN first in its initial order.
  if (order[0] == SDPBackend::flash_attention && order[1] == SDPBackend::efficient_attention &&
      order[2] == SDPBackend::math)
    order = {SDPBackend::cudnn_attention, order[0], order[1], order[2]};
  for (auto backend : order)
    if (can_use(backend, {q, k, v, mask, rate, causal, grouped})) return int64_t(backend);
  TORCH_CHECK(false, "No available kernel. Aborting execution.");
}

// The stub does not tell its pointer, so a copy of all of it restores that.
extern "C" void install_attention(bool is_installed) {
  auto& stub = at::native::_fused_sdp_choice_stub;
  static char before[sizeof stub];
  if (!is_installed) return (void)std::memcpy((void*)&stub, before, sizeof stub);
  std::memcpy(before, (void*)&stub, sizeof stub);
  stub.set_cuda_dispatch_ptr(choose_attention);
}
