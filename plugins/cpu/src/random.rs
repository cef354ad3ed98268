//! `plugbay.Random`: uniform numbers from Philox, each a function of the key and its position.
//!
//! The generator is that of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3", 2011.

use plugbay_api::Result;

use crate::kernels::{Kernels, Spec, input, output, with_type};
use crate::number::FLOATS;

const MULTIPLIERS: [u64; 2] = [0xD2E7_470E_E14C_6C93, 0xCA5A_8263_9512_1157];
const KEY_STEPS: [u64; 2] = [0x9E37_79B9_7F4A_7C15, 0xBB67_AE85_84CA_A73B];

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("Random", FLOATS).domain("plugbay"), |machine, call| {
        let key = input::<u64>(call, 1)?[0];
        with_type!(call.describe_output(0)?.dtype(), floats, T => {
            // From a signed integer, which takes one instruction.
            let unit = |word: u64| (word >> (64 - T::MANTISSA_DIGITS)) as i64 as T * (T::EPSILON / 2.0);
            let (fours, rest) = output::<T>(call)?.as_chunks_mut::<4>();
            machine.for_rows(fours, 1, 32 * fours.len(), &|first, y| {
                for (y, counter) in y.iter_mut().zip(first as u64 + 1..) {
                    *y = philox(counter, key).map(unit);
                }
            });
            for (y, word) in rest.iter_mut().zip(philox(fours.len() as u64 + 1, key)) {
                *y = unit(word);
            }
            Ok(())
        })
    })
}

#[inline(always)]
fn philox(counter: u64, key: u64) -> [u64; 4] {
    let (mut words, mut key) = ([counter, 0, 0, 0], [key, 0]);
    for _ in 0..10 {
        let [a, b] = [0, 1].map(|at| u128::from(MULTIPLIERS[at]) * u128::from(words[2 * at]));
        words = [
            (b >> 64) as u64 ^ words[1] ^ key[0],
            b as u64,
            (a >> 64) as u64 ^ words[3] ^ key[1],
            a as u64,
        ];
        key = [0, 1].map(|at| key[at].wrapping_add(KEY_STEPS[at]));
    }
    words
}
