//! The cells beside ONNX's equations in `f64`, at every SIMD level and with every way of sharing work.

use super::*;
use crate::testing::{assert_close, machines, noise};

/// Inputs for both directions.
struct Layer {
    cell: Cell,
    /// The steps, the batch, X's width and H.
    sizes: [usize; 4],
    x: Vec<f32>,
    weights: [Vec<f32>; 2],
    bias: Vec<f32>,
    lengths: Vec<i32>,
    initial: [Vec<f32>; 2],
    peepholes: Vec<f32>,
}

impl Layer {
    fn new(cell: Cell, sizes @ [steps, batch, width, hidden]: [usize; 4]) -> Self {
        let rows = 2 * cell.gates() * hidden;
        let weights = |depth: usize| {
            noise(rows * depth, depth as u64).iter().map(|w| w / (depth as f32).sqrt()).collect()
        };
        Self {
            cell,
            sizes,
            x: noise(steps * batch * width, 1),
            weights: [width, hidden].map(weights),
            bias: noise(2 * rows, 2),
            lengths: (0..batch).map(|row| (steps - row % (steps + 1)) as i32).collect(),
            initial: [3, 4].map(|seed| noise(2 * batch * hidden, seed)),
            peepholes: noise(6 * hidden, 5),
        }
    }

    fn computed(&self, machine: &Machine) -> [Vec<f32>; 3] {
        let ([steps, batch, width, hidden], is_lstm) = (self.sizes, self.cell == Cell::Lstm);
        let [w, r] = [(0, width), (1, hidden)].map(|(which, depth)| {
            let gates = Gates::new(machine.simd, [2, self.cell.gates(), hidden, depth]);
            let mut packed = vec![f32::NAN; gates.packed_len()];
            gates.pack(machine, &self.weights[which], &mut packed);
            (gates, packed)
        });
        let recurrence = Recurrence {
            cell: self.cell,
            backwards: &[false, true],
            steps,
            batch,
            x: &self.x,
            w: (w.0, &w.1),
            r: (r.0, &r.1),
            bias: Some(&self.bias),
            lengths: Some(&self.lengths),
            initial: [Some(&self.initial[0]), is_lstm.then_some(&self.initial[1])],
            peepholes: is_lstm.then_some(&self.peepholes),
        };
        let [mut y, mut h, mut c] =
            [steps, 1, is_lstm.into()].map(|count| vec![f32::NAN; count * 2 * batch * hidden]);
        recurrence.compute(machine, &mut y, [&mut h, &mut c]).unwrap();
        [y, h, c]
    }

    /// Replaces the states with the next.
    fn step(&self, way: usize, x: &[f64], [h, c]: &mut [Vec<f64>; 2]) {
        let (hidden, gates, before) = (self.sizes[3], self.cell.gates(), h.clone());
        let linear = |which: usize, gate: usize, unit: usize, x: &[f64]| {
            let row = &self.weights[which][((way * gates + gate) * hidden + unit) * x.len()..];
            let bias = self.bias[((2 * way + which) * gates + gate) * hidden + unit];
            x.iter().zip(row).map(|(x, &w)| x * f64::from(w)).sum::<f64>() + f64::from(bias)
        };
        let sum = |gate, unit| linear(0, gate, unit, x) + linear(1, gate, unit, &before);
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let scaled: Vec<_> = (0..hidden).map(|unit| sigmoid(sum(1, unit)) * before[unit]).collect();
        for (unit, (h, c)) in h.iter_mut().zip(c).enumerate() {
            let gate = |gate: usize, c: f64| {
                let peephole = self.peepholes[(3 * way + gate) * hidden + unit];
                sigmoid(sum(gate, unit) + c * f64::from(peephole))
            };
            let recurrent = match self.cell {
                Cell::Lstm => {
                    *c = gate(2, *c) * *c + gate(0, *c) * sum(3, unit).tanh();
                    *h = gate(1, *c) * c.tanh();
                    continue;
                }
                Cell::GruResetFirst => linear(1, 2, unit, &scaled),
                Cell::GruResetLast => gate(1, 0.0) * linear(1, 2, unit, &before),
            };
            let (update, new) = (gate(0, 0.0), (linear(0, 2, unit, x) + recurrent).tanh());
            *h = (1.0 - update) * new + update * *h;
        }
    }

    fn plain(&self) -> [Vec<f64>; 3] {
        let [steps, batch, width, hidden] = self.sizes;
        let wide = |values: &[f32]| values.iter().map(|&x| f64::from(x)).collect::<Vec<_>>();
        let [mut y, mut h, mut c] =
            [steps, 0, 0].map(|count| vec![0.0; count * 2 * batch * hidden]);
        for place in 0..2 * batch {
            let (way, row) = (place / batch, place % batch);
            let length = self.lengths[row] as usize;
            let mut states = self.initial.each_ref().map(|all| match length {
                0 => vec![0.0; hidden],
                _ => wide(&all[place * hidden..][..hidden]),
            });
            for step in (0..length).map(|turn| if way == 0 { turn } else { length - 1 - turn }) {
                self.step(
                    way,
                    &wide(&self.x[(step * batch + row) * width..][..width]),
                    &mut states,
                );
                y[(step * 2 * batch + place) * hidden..][..hidden].copy_from_slice(&states[0]);
            }
            h.extend(&states[0]);
            c.extend(states[1].iter().filter(|_| self.cell == Cell::Lstm));
        }
        [y, h, c]
    }
}

#[test]
fn each_cell_follows_its_equations_and_threads_change_no_bit() {
    let sizes = [[3, 1, 2, 1], [100, 1, 7, 21], [4, 1, 9, 200], [3, 4, 300, 170], [3, 99, 5, 17]];
    for cell in [Cell::Lstm, Cell::GruResetFirst, Cell::GruResetLast] {
        for layer in sizes.map(|sizes| Layer::new(cell, sizes)) {
            let (wanted, mut alone) = (layer.plain(), Default::default());
            for machine in machines() {
                let found = layer.computed(machine);
                found.iter().zip(&wanted).for_each(|(got, want)| assert_close(got, want, 1e-5));
                match machine.pool.threads() {
                    1 => alone = found,
                    _ => assert!(found == alone, "{cell:?} of {:?}", layer.sizes),
                }
            }
        }
    }
}
