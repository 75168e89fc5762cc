
// cuDNN's part of `lstm`, `gru` and the like, which call it through pointers. These lead to cudnn.py.

#include <ATen/native/RNN.h>

using at::Tensor;
using at::TensorList;

template <class... Options>
static std::vector<Tensor> recur(
    int64_t mode, const Tensor& x, std::optional<Tensor> counts, TensorList state, TensorList weights, Options... options) {
  torch::jit::Stack stack{mode, x, counts, state, weights, options...};
  c10::Dispatcher::singleton().findSchemaOrThrow("emulated::recur", "").callBoxed(stack);
  return stack[0].toTensorVector();
}

template <int mode, class Padded, class Packed>
static void connect(Padded& padded, Packed& packed) {
  padded.set_cuda_dispatch_ptr([](Tensor& y, Tensor& h, const Tensor& x, const Tensor& state, TensorList weights, auto... options) {
    auto results = recur(mode, x, {}, {state}, weights, options...);
    y = results[0], h = results[1];
  });
  packed.set_cuda_dispatch_ptr(
      [](Tensor& y, Tensor& h, const Tensor& x, const Tensor& counts, const Tensor& state, TensorList weights, auto... options) {
        auto results = recur(mode, x, counts, {state}, weights, options..., false);
        y = results[0], h = results[1];
      });
}

extern "C" void connect_cudnn() {
  using namespace at::native;
  connect<0>(rnn_relu_cudnn_stub, rnn_relu_packed_cudnn_stub);
  connect<1>(rnn_tanh_cudnn_stub, rnn_tanh_packed_cudnn_stub);
  connect<3>(gru_cudnn_stub, gru_packed_cudnn_stub);
  lstm_cudnn_stub.set_cuda_dispatch_ptr(
      [](Tensor& y, Tensor& h, Tensor& c, const Tensor& x, TensorList state, TensorList weights, auto... options) {
        auto results = recur(2, x, {}, state, weights, options...);
        y = results[0], h = results[1], c = results[2];
      });
  lstm_packed_cudnn_stub.set_cuda_dispatch_ptr(
      [](Tensor& y, Tensor& h, Tensor& c, const Tensor& x, const Tensor& counts, TensorList state, TensorList weights, auto... options) {
        auto results = recur(2, x, counts, state, weights, options..., false);
        y = results[0], h = results[1], c = results[2];
      });
}

// Whether the generator has been seeded or set since this was last asked.
extern "C" bool take_rnn_reset(int index) {
  return std::exchange(default_generators[index].get<Counter>()->resets_rnn, false);
}
