//! `MaxPool` of bytes over one or two axes: down the columns of a plane, and then along all its rows at once.

use crate::machine::Machine;
use crate::window::{Axis, within};
use crate::workspace::with_workspace;

pub struct BytePool {
    down: Axis,
    along: Axis,
    /// The length of a padded row, and how far a window reaches along it.
    pitch: usize,
    reach: usize,
}

impl BytePool {
    /// `None` for more axes, for empty planes, and where most of a row is padding or starts no window.
    pub fn new(axes: &[Axis]) -> Option<Self> {
        let [down, along] = Axis::plane(axes)?;
        let reach = (along.taps - 1).checked_mul(along.dilation)?;
        let last = (along.output - 1).checked_mul(along.stride)?.checked_add(reach)?;
        let pitch = last.saturating_add(1).max(along.unpadded().end);
        let fits = down.input * along.input > 0
            && pitch / 4 <= along.input.min(4 * along.output)
            && down.output / 4 <= down.input;
        fits.then_some(Self { down, along, pitch, reach })
    }

    /// The bytes that a task works in.
    pub fn room(&self) -> usize {
        2 * self.down.output * self.pitch
    }

    /// `flip` turns a byte into an unsigned one of the same rank. Padding has the lowest.
    pub fn compute(&self, machine: &Machine, (x, flip): (&[u8], u8), y: &mut [u8]) {
        let (input, output) =
            (self.down.input * self.along.input, self.down.output * self.along.output);
        let cost =
            (x.len() / 12).saturating_mul(self.down.taps.min(self.down.input) + self.along.taps);
        machine.for_rows(y, output, cost, &|first, y| {
            with_workspace(self.room(), |memory: &mut [u8]| {
                let (columns, windows) = memory.split_at_mut(self.room() / 2);
                machine.simd.at_most_avx2().run(
                    #[inline(always)]
                    |_| {
                        for (x, y) in x[first * input..].chunks(input).zip(y.chunks_mut(output)) {
                            self.pool_columns((x, flip), columns);
                            self.pool_rows(columns, windows);
                            self.pick(windows, (y, flip));
                        }
                    },
                );
            });
        });
    }

    #[inline(always)]
    fn pool_columns(&self, (x, flip): (&[u8], u8), columns: &mut [u8]) {
        let Self { down, along, pitch, .. } = *self;
        columns.fill(0);
        for (output, row) in columns.chunks_mut(pitch).enumerate() {
            let (origin, row) = (output * down.stride, &mut row[along.unpadded()]);
            for tap in within(down.unpadded(), origin, down.dilation, down.taps) {
                let x = &x[(origin + tap * down.dilation - down.pads[0]) * along.input..];
                row.iter_mut().zip(x).for_each(|(most, x)| *most = (x ^ flip).max(*most));
            }
        }
    }

    /// Finds the greatest of a window at every place, whatever the stride.
    #[inline(always)]
    fn pool_rows(&self, columns: &[u8], windows: &mut [u8]) {
        windows.copy_from_slice(columns);
        for offset in (0..=self.reach).step_by(self.along.dilation).skip(1) {
            windows.iter_mut().zip(&columns[offset..]).for_each(|(most, &x)| *most = x.max(*most));
        }
    }

    #[inline(always)]
    fn pick(&self, windows: &[u8], (y, flip): (&mut [u8], u8)) {
        for (y, row) in y.chunks_mut(self.along.output).zip(windows.chunks(self.pitch)) {
            match self.along.stride {
                1 => y.iter_mut().zip(row).for_each(|(y, x)| *y = x ^ flip),
                2 if row.len() / 2 >= y.len() => {
                    let pairs = row.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair));
                    y.iter_mut().zip(pairs).for_each(|(y, pair)| *y = pair as u8 ^ flip);
                }
                stride => {
                    y.iter_mut().zip(row.iter().step_by(stride)).for_each(|(y, x)| *y = x ^ flip)
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{machines, noise};
    use crate::window::{axis, plain_windows};

    #[test]
    fn padded_dilated_and_overhanging_windows_match_a_plain_search() {
        let overhanging = Axis { output: 3, ..axis([8, 4, 3, 1, 0, 0]) };
        let all =
            [[112, 3, 2, 1, 1, 1], [9, 3, 1, 2, 2, 2], [41, 1, 2, 1, 0, 0], [5, 2, 1, 1, 3, 3]];
        let all: Vec<_> = all.map(axis).into_iter().chain([overhanging]).collect();
        let pairs = all.iter().flat_map(|&down| all.iter().map(move |&along| vec![down, along]));
        for (axes, flip) in pairs.chain([vec![all[0]]]).zip([0, 0x80].into_iter().cycle()) {
            let (plane, windows) = (axes.iter().map(|it| it.input).product(), plain_windows(&axes));
            let x: Vec<_> = noise(23 * plane, 3).iter().map(|x| (x * 128.0) as i8 as u8).collect();
            let greatest = |x: &[u8], window: &[Option<usize>]| {
                window.iter().flatten().map(|&at| x[at] ^ flip).max().unwrap_or(0) ^ flip
            };
            let want: Vec<_> =
                x.chunks(plane).flat_map(|x| windows.iter().map(|it| greatest(x, it))).collect();
            for machine in machines() {
                let mut y = vec![7; want.len()];
                BytePool::new(&axes).unwrap().compute(machine, (&x, flip), &mut y);
                assert!(y == want);
            }
        }
    }
}
