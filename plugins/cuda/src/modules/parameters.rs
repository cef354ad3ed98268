//! The structs and constants that launchers share with kernels. `parameters.cuh` is written from
//! these, with assertions that the compiler lays each struct out as Rust does.

use std::fmt::Write;
use std::mem::offset_of;

use plugbay_api::DType;
use plugbay_api::kernel::Fault;

/// A type that both languages have.
pub trait Shared {
    /// Its name in CUDA, or that of an array's elements.
    const NAME: &str;

    /// What follows a field's name.
    fn extents() -> String {
        String::new()
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Shared for $type {
            const NAME: &str = stringify!($type);
        }
    )*};
}
numbers!(i32, i64, u32, u64, f32);

impl<T: Shared, const N: usize> Shared for [T; N] {
    const NAME: &str = T::NAME;

    fn extents() -> String {
        format!("[{N}]{}", T::extents())
    }
}

macro_rules! shared {
    (
        $($(#[$about:meta])* const $CONSTANT:ident: $width:ty = $value:expr;)*
        ---
        $($(#[$doc:meta])* struct $Struct:ident { $($(#[$note:meta])* $field:ident: $type:ty,)* })*
    ) => {
        $($(#[$about])* pub const $CONSTANT: $width = $value;)*

        $(
            $(#[$doc])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $Struct { $($(#[$note])* pub $field: $type,)* }

            impl Default for $Struct {
                fn default() -> Self {
                    // SAFETY: every field is `Shared`, and so is made of numbers.
                    unsafe { std::mem::zeroed() }
                }
            }

            impl Shared for $Struct {
                const NAME: &str = stringify!($Struct);
            }
        )*

        fn declarations(out: &mut String) -> std::fmt::Result {
            $(writeln!(out, "constexpr {} {} = {};", if <$width>::MIN == 0 { "u32" } else { "i32" }, stringify!($CONSTANT), $CONSTANT)?;)*
            $(
                let name = $Struct::NAME;
                writeln!(out, "struct {name} {{")?;
                $(writeln!(out, "    {} {}{};", <$type>::NAME, stringify!($field), <$type>::extents())?;)*
                writeln!(out, "}};\nstatic_assert(sizeof({name}) == {});", size_of::<$Struct>())?;
                $(
                    let (field, offset) = (stringify!($field), offset_of!($Struct, $field));
                    writeln!(out, "ASSERT_OFFSET({name}, {field}, {offset})")?;
                )*
            )*
            Ok(())
        }
    };
}

shared! {
    /// The threads in a block, unless a row needs more.
    const BLOCK: u32 = 256;
    const LARGEST_BLOCK: i64 = 1024;
    /// The side of a tile that is transposed.
    const TILE: u32 = 32;
    /// How many values of a row one thread keeps in registers.
    const HELD_IN_PACKS: i64 = 32;
    /// The same for values that each have an address of their own. More would spill to memory.
    const HELD_SINGLY: i64 = 16;
    /// The largest partial result of a reduction.
    const PARTIAL_BYTES: i64 = 16;
    /// A sort takes up to 2 to this power of indices.
    const POSITION_BITS: u32 = 24;
    const DIGIT_BITS: u32 = 8;
    /// The entries that one warp sorts.
    const SORT_TILE: u32 = 1024;
    /// The sorted updates that one thread combines.
    const CHUNK: u32 = 16;
    /// The outputs of a direct convolution that one thread computes.
    const STRIP: u32 = 8;
    /// The same for a pack of channels.
    const RUN: i64 = 4;
    /// The sorted runs that one launch of ArgTopK makes one of.
    const MERGED_RUNS: i64 = 16;
    /// The columns of a packed product that one block computes.
    const PACKED_COLUMNS: i64 = 16;
    const ATTENDING_WARPS: i64 = 4;
    const TERM_BIAS: i64 = 1;
    const TERM_MASK: i64 = 2;
    const GUARD_NONE: u32 = 0;
    const GUARD_EMPTY: u32 = 1;
    const GUARD_NAN: u32 = 2;
    const SOURCE_PACKS: u32 = 0;
    const SOURCE_ELEMENTS: u32 = 1;
    const SOURCE_PARTIALS: u32 = 2;
    const ACTIVATION_NONE: u32 = 0;
    const ACTIVATION_RELU: u32 = 1;
    const ACTIVATION_GELU: u32 = 2;
    const ACTIVATION_GELU_TANH: u32 = 3;
    const COMBINE_ADD: u32 = 0;
    const COMBINE_MUL: u32 = 1;
    const COMBINE_MAX: u32 = 2;
    const COMBINE_MIN: u32 = 3;
    const FAULT_INDEX: u32 = Fault::Index as u32;
    const FAULT_DIVISION: u32 = Fault::Division as u32;
    ---

    /// A size, and how to divide by it with a multiplication and a shift.
    struct Divisor {
        size: u32,
        multiplier: u32,
        shift: u32,
    }

    /// An output and its inputs, of one shape. The innermost axis comes first.
    struct Map {
        addresses: [u64; OPERANDS],
        fault: u64,
        /// The threads that have work.
        items: u32,
        /// How many of them take a pack of elements, and not just one.
        packs: u32,
        rank: u32,
        /// The kernel's own.
        mode: u32,
        alpha: f32,
        beta: f32,
        sizes: [Divisor; MOST_AXES],
        strides: [[i32; OPERANDS]; MOST_AXES],
    }

    /// Moves between `whole`, [outer, n, inner], and `picked`, [outer, count, inner], which has
    /// `items`. Those and `inner` count units of the kernel's width.
    struct Indexed {
        whole: u64,
        indices: u64,
        picked: u64,
        fault: u64,
        n: i64,
        count: i64,
        inner: i64,
        items: i64,
        /// For a scatter that combines.
        combination: u32,
    }

    /// One pass of a radix sort, by the digit at `shift`. An entry is an index, above
    /// `POSITION_BITS` that say where it stood. One that is out of range is sorted as `n`.
    struct Sort {
        /// Entries or, in the first pass, indices.
        source: u64,
        target: u64,
        /// An int32 for each digit and tile: how many entries have it, or where the first one goes.
        counts: u64,
        fault: u64,
        n: i64,
        count: u32,
        tiles: u32,
        shift: u32,
    }

    /// One level of a scatter that combines, from `values`, [outer, pitch, inner], into `whole`,
    /// [outer, n, inner]. There are `count` values in a column, each for `span` sorted entries.
    struct Accumulate {
        whole: u64,
        entries: u64,
        values: u64,
        /// The next level's values, [outer, chunks, inner].
        carries: u64,
        n: i64,
        inner: i64,
        pitch: i64,
        items: i64,
        entry_count: u32,
        count: u32,
        span: u32,
        chunks: u32,
        combination: u32,
    }

    struct Ravel {
        indices: u64,
        y: u64,
        fault: u64,
        items: i64,
        sizes: [i64; 64],
        rank: u32,
        takes_negative: u32,
    }

    struct Scan {
        x: u64,
        y: u64,
        rows: i64,
        n: i64,
        inner: i64,
        /// Each row is cut into this many parts, of `span` elements.
        parts: i64,
        span: i64,
        /// 0, or a widened value for each of [outer, parts, inner].
        carries: u64,
        combination: u32,
        exclusive: u32,
        reverse: u32,
    }

    struct Reduce {
        x: u64,
        y: u64,
        outputs: i64,
        n: i64,
        inner: i64,
        /// Each output's `n` elements are cut into this many parts, of `span` elements.
        parts: i64,
        span: i64,
        /// What a mean divides by.
        terms: i64,
        lanes: u32,
        source: u32,
        prefer_last: u32,
    }

    struct Rows {
        x: u64,
        y: u64,
        scale: u64,
        bias: u64,
        rows: i64,
        n: i64,
        inner: i64,
        lanes: u32,
        logarithm: u32,
        is_centred: u32,
        epsilon: f32,
    }

    /// Strides are of the batch, the rows and the columns. The residual lies as `y` does.
    struct Multiply {
        a: u64,
        b: u64,
        bias: u64,
        residual: u64,
        y: u64,
        batch: i64,
        m: i64,
        k: i64,
        n: i64,
        a_strides: [i64; 3],
        b_strides: [i64; 3],
        y_strides: [i64; 2],
        /// `y` is float32, whatever the inputs are.
        is_wide: u32,
    }

    /// Tap `t` of output `o` reads input `o * stride + t * dilation - before`.
    struct Window {
        input: [i64; 3],
        output: [i64; 3],
        taps: [i64; 3],
        stride: [i64; 3],
        dilation: [i64; 3],
        before: [i64; 3],
        after: [i64; 3],
        input_size: i64,
        output_size: i64,
        tap_count: i64,
    }

    struct Pool {
        x: u64,
        y: u64,
        items: i64,
        /// The channels if they come last, and otherwise 1.
        inner: i64,
        window: Window,
        counts_padding: u32,
    }

    struct Unfold {
        x: u64,
        y: u64,
        channels: i64,
        /// The output position of the first column.
        first: i64,
        columns: i64,
        pitch: i64,
        window: Window,
    }

    struct Convolve {
        x: u64,
        weights: u64,
        bias: u64,
        residual: u64,
        y: u64,
        items: i64,
        filters: i64,
        group_filters: i64,
        group_channels: i64,
        window: Window,
        activation: u32,
    }

    /// A convolution whose threads each take a strip of outputs, and whose planes and `items` fit
    /// in 31 bits. An item is a place in `grid`, whose innermost axis comes first.
    struct Strips {
        layer: Convolve,
        grid: [Divisor; 4],
        group_filters: Divisor,
        items: u32,
    }

    /// The form, whose optional inputs are 0 if absent. Strides are of the batch, the head, the
    /// token and, in a term, the key.
    struct Attention {
        q: u64,
        k: u64,
        v: u64,
        y: u64,
        bias: u64,
        mask: u64,
        lengths: u64,
        sinks: u64,
        fault: u64,
        /// If there are several splits, their sums: [batch, heads, queries, splits, width + 4].
        partials: u64,
        q_strides: [i64; 3],
        k_strides: [i64; 3],
        v_strides: [i64; 3],
        y_strides: [i64; 3],
        bias_strides: [i64; 4],
        mask_strides: [i64; 4],
        sink_stride: i64,
        queries: i64,
        keys: i64,
        heads: i64,
        /// How many heads of Q share one of K and V.
        group: i64,
        /// The window's ends, from a query's number. They include `past` if there is one.
        first: i64,
        last: i64,
        has_past: u32,
        /// The blocks that share a row's keys.
        splits: i32,
        guard: u32,
        /// The sum of `TERM_*` for those whose keys are neighbours, in rows that are aligned to 8.
        packed_terms: u32,
        scale: f32,
        softcap: f32,
        mask_value: f32,
    }

    /// A piece of the scores: `rows` of them, for this many `heads` and `queries` of some sequences.
    struct Weigh {
        attention: Attention,
        products: u64,
        weights: u64,
        rows: i64,
        heads: i64,
        queries: i64,
        first_batch: i64,
        first_head: i64,
        first_query: i64,
        lanes: u32,
    }

    /// The form's inputs, contiguous.
    struct PackedProduct {
        x: u64,
        weights: u64,
        scales: u64,
        zeros: u64,
        bias: u64,
        y: u64,
        rows: i64,
        n: i64,
        k: i64,
        bits: u32,
        block_shift: u32,
        /// No earlier launch can be writing the weights, the scales or the zero points.
        has_constant_weights: u32,
    }

    /// `rows` counts the batch, the heads and the positions.
    struct Rotate {
        x: u64,
        cos: u64,
        sin: u64,
        y: u64,
        x_strides: [i64; 4],
        cos_strides: [i64; 3],
        sin_strides: [i64; 3],
        rows: i64,
        heads: i64,
        positions: i64,
        width: i64,
        pairs: i64,
        is_interleaved: u32,
    }

    /// One pass of ArgTopK over `rows` of `n`, which are cut into `runs` of `span`.
    struct Top {
        source: u64,
        target: u64,
        rows: i64,
        n: i64,
        inner: i64,
        k: i64,
        runs: i64,
        span: i64,
        takes_largest: u32,
    }

    /// `start` and `delta` are the bits of an integer, or of a float32.
    struct Range {
        y: u64,
        items: i64,
        start: u64,
        delta: u64,
    }
}

/// The most operands of a [`Map`].
pub const OPERANDS: usize = 8;
/// The most axes in one launch of a [`Map`].
pub const MOST_AXES: usize = 8;

impl Divisor {
    /// `size` is from 1 to 2^31. This is Granlund and Montgomery's method.
    pub fn new(size: u32) -> Self {
        let shift = size.next_power_of_two().trailing_zeros();
        let multiplier = (((1u64 << shift) - u64::from(size)) << 32) / u64::from(size) + 1;
        Self { size, multiplier: multiplier as u32, shift }
    }
}

/// What `prelude.cuh` calls a dtype.
pub fn type_name(dtype: DType) -> String {
    let shorter = [("bool", "boolean"), ("float", "f"), ("uint", "u"), ("int", "i")];
    shorter.iter().fold(dtype.to_string(), |name, (long, short)| name.replace(long, short))
}

/// The value of a dtype's `DTYPE_` constant.
pub fn type_code(dtype: DType) -> u32 {
    DType::ALL.iter().take_while(|&&known| known != dtype).count() as u32
}

pub fn header() -> String {
    // NVRTC has no offsetof, but takes the address of a member of a null pointer as a constant.
    let mut out = String::from(
        "#pragma once\n\
         #ifdef __GNUC__\n\
         #define ASSERT_OFFSET(S, field, at) static_assert(__builtin_offsetof(S, field) == at);\n\
         #else\n\
         #define ASSERT_OFFSET(S, field, at) static_assert(u64(__INTADDR__(&((S *)0)->field)) == at);\n\
         #endif\n",
    );
    for &dtype in DType::ALL {
        out += &format!(
            "constexpr u32 DTYPE_{} = {};\n",
            type_name(dtype).to_uppercase(),
            type_code(dtype)
        );
    }
    declarations(&mut out).expect("a string takes any text");
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_is_exact_for_every_index_that_a_launch_can_have() {
        let top = i32::MAX as u32;
        let near_powers = (2..31).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
        for size in (1..700).chain(near_powers).chain([50_257, top]) {
            let Divisor { multiplier, shift, .. } = Divisor::new(size);
            let last = top / size * size;
            for index in [0, 1, size - 1, size, top / 3, last - 1, last, top] {
                let high = ((u64::from(index) * u64::from(multiplier)) >> 32) as u32;
                assert_eq!(high.wrapping_add(index) >> shift, index / size, "{index} / {size}");
            }
        }
    }
}
