//! What a step makes of its gates' sums, for some hidden units of one sequence.
//!
//! Each function has a loop of its own, since the CPU overlaps the iterations of short chains of
//! dependent operations far better than those of a long one.

use crate::math;
use crate::simd::Fma;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    Lstm,
    /// The reset gate scales the state, before its product with R.
    GruResetFirst,
    /// It scales that product.
    GruResetLast,
}

impl Cell {
    pub fn gates(self) -> usize {
        if self == Self::Lstm { 4 } else { 3 }
    }
}

#[inline(always)]
fn sigmoid(fma: Fma, values: &mut [f32]) {
    for value in values {
        *value = math::sigmoid(fma, *value);
    }
}

#[inline(always)]
fn tanh(fma: Fma, values: &mut [f32]) {
    for value in values {
        *value = math::tanh(fma, *value);
    }
}

#[inline(always)]
fn add_products(fma: Fma, sums: &mut [f32], a: &[f32], b: &[f32]) {
    for (sum, (&a, &b)) in sums.iter_mut().zip(a.iter().zip(b)) {
        *sum = fma.mul_add(a, b, *sum);
    }
}

/// Updates the memory `c`, and writes the next state to `h`.
#[inline(always)]
pub fn lstm(
    fma: Fma,
    [input, output, forget, new]: [&mut [f32]; 4],
    peepholes: Option<[&[f32]; 3]>,
    c: &mut [f32],
    h: &mut [f32],
) {
    if let Some([on_input, _, on_forget]) = peepholes {
        add_products(fma, input, on_input, c);
        add_products(fma, forget, on_forget, c);
    }
    sigmoid(fma, input);
    sigmoid(fma, forget);
    tanh(fma, new);
    for ((c, &forget), (&input, &new)) in c.iter_mut().zip(&*forget).zip(input.iter().zip(&*new)) {
        *c = fma.mul_add(forget, *c, input * new);
    }
    if let Some([_, on_output, _]) = peepholes {
        add_products(fma, output, on_output, c);
    }
    sigmoid(fma, output);
    for (h, (&output, &c)) in h.iter_mut().zip(output.iter().zip(&*c)) {
        *h = output * math::tanh(fma, c);
    }
}

/// Writes the state as the reset gate leaves it.
#[inline(always)]
pub fn reset_state(fma: Fma, reset: &[f32], h: &[f32], scaled: &mut [f32]) {
    for (scaled, (&reset, &h)) in scaled.iter_mut().zip(reset.iter().zip(h)) {
        *scaled = math::sigmoid(fma, reset) * h;
    }
}

/// Adds the state's share of the new value, as the reset gate leaves it.
#[inline(always)]
pub fn reset_product(fma: Fma, reset: &mut [f32], product: &[f32], new: &mut [f32]) {
    sigmoid(fma, reset);
    add_products(fma, new, reset, product);
}

/// Writes a GRU's next state.
#[inline(always)]
pub fn gru(fma: Fma, [update, new]: [&mut [f32]; 2], h: &[f32], next: &mut [f32]) {
    sigmoid(fma, update);
    tanh(fma, new);
    for ((next, &h), (&update, &new)) in next.iter_mut().zip(h).zip(update.iter().zip(&*new)) {
        *next = fma.mul_add(1.0 - update, new, update * h);
    }
}
