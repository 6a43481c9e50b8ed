//! Multi-head attention, twice differentiable and deterministic.

use tch::Tensor;

/// Returns `softmax(query key^T / sqrt(head_dim)) value`. Each tensor is `[batch, tokens, heads, head_dim]`, and the query
/// may have fewer tokens than the key and the value.
pub fn attend(query: &Tensor, key: &Tensor, value: &Tensor) -> Tensor {
    let inputs = [query, key, value];
    let [query, key, value] = inputs.map(|input| input.transpose(1, 2));
    // libtorch's fused attention has no second derivative.
    let output = if inputs.iter().any(|input| input.requires_grad()) {
        let scale = (query.size()[3] as f64).sqrt().recip();
        (query * scale).matmul(&key.transpose(2, 3)).softmax(3, None).matmul(&value)
    } else {
        Tensor::scaled_dot_product_attention(&query, &key, &value, None::<Tensor>, 0.0, false, None, false)
    };
    output.transpose(1, 2)
}
