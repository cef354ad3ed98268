//! The `.cu` files, and the dtypes and options that each is compiled for.

use std::array::from_fn;
use std::sync::LazyLock;

use plugbay_api::DType;

use super::parameters;
use crate::nvidia::nvrtc::Source;

pub const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];
pub const INTEGERS: &[DType] = &[DType::I32, DType::I64];
pub const NUMBERS: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::I32, DType::I64];
pub const COMPARABLE: &[DType] =
    &[DType::F32, DType::F16, DType::BF16, DType::I32, DType::I64, DType::BOOL];

macro_rules! embed {
    ($name:literal) => {
        ($name, include_str!(concat!("../../kernels/", $name)))
    };
}

macro_rules! files {
    ($($File:ident: $name:literal for $dtypes:expr $(, by $($option:ident)+)?;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub enum File { $($File),* }

        /// In the order of [`File`].
        const FILES: &[Entry] = &[$(Entry {
            file: File::$File,
            source: embed!($name),
            dtypes: $dtypes,
            options: &[$($(stringify!($option)),+)?],
        }),*];
    };
}

struct Entry {
    file: File,
    /// Its name and its text.
    source: (&'static str, &'static str),
    /// With none it is compiled once, for all.
    dtypes: &'static [DType],
    /// The macros that a model's sizes give values to.
    options: &'static [&'static str],
}

files! {
    Accumulate: "accumulate.cu" for &[DType::F32, DType::I32, DType::I64];
    Attention: "attention.cu" for &[DType::F16, DType::BF16], by HEAD TILES KEYS TERM TERM_ROWS;
    Binary: "binary.cu" for COMPARABLE;
    Cast: "cast.cu" for &[];
    Decode: "decode.cu" for FLOATS, by HEAD WARPS;
    Depthwise: "depthwise.cu" for FLOATS;
    DirectConv: "direct_conv.cu" for FLOATS;
    Indexing: "indexing.cu" for &[];
    LayerNorm: "layer_norm.cu" for FLOATS;
    Movement: "movement.cu" for &[];
    PackedProduct: "packed_product.cu" for FLOATS, by GROUP ZEROS;
    Product: "product.cu" for NUMBERS;
    Reduce: "reduce.cu" for NUMBERS;
    Rotary: "rotary.cu" for FLOATS;
    Sequence: "sequence.cu" for NUMBERS;
    Softmax: "softmax.cu" for FLOATS;
    Sort: "sort.cu" for &[];
    Top: "top.cu" for NUMBERS;
    Unary: "unary.cu" for NUMBERS;
    Weigh: "weigh.cu" for FLOATS;
    Window: "window.cu" for FLOATS;
}

const HEADERS: &[(&str, &str)] = &[
    embed!("activation.cuh"),
    embed!("attention.cuh"),
    embed!("cast.cuh"),
    embed!("combine.cuh"),
    embed!("elementwise.cuh"),
    embed!("fragments.cuh"),
    embed!("lanes.cuh"),
    embed!("map.cuh"),
    embed!("prelude.cuh"),
    embed!("row.cuh"),
    embed!("window.cuh"),
];

/// What compiles to one module.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant(File, Option<DType>, [u16; 5]);

impl File {
    pub const fn untyped(self) -> Variant {
        Variant(self, None, [0; _])
    }

    pub fn of(self, dtype: DType) -> Variant {
        self.specialized(dtype, &[])
    }

    /// With a value for each of its options.
    pub fn specialized(self, dtype: DType, values: &[i64]) -> Variant {
        assert_eq!(values.len(), FILES[self as usize].options.len());
        Variant(self, Some(dtype), from_fn(|index| values.get(index).map_or(0, |&it| it as u16)))
    }
}

impl Variant {
    /// Those that do not depend on a model.
    pub fn all() -> Vec<Self> {
        let variants = |&Entry { file, dtypes, .. }| match dtypes {
            [] => vec![file.untyped()],
            _ => dtypes.iter().map(|&dtype| file.of(dtype)).collect(),
        };
        FILES.iter().filter(|entry| entry.options.is_empty()).flat_map(variants).collect()
    }

    pub fn source(self) -> Source<'static> {
        let Entry { source: (name, text), dtypes, options, .. } = FILES[self.0 as usize];
        // So that `all` has every such module that a kernel can ask for.
        assert!(
            self.1.map_or(dtypes.is_empty(), |dtype| dtypes.contains(&dtype)),
            "{name} is not for {:?}",
            self.1
        );
        let mut source = with_headers(name, text);
        if let Some(dtype) = self.1 {
            let class = match dtype {
                _ if dtype.is_float() => "FLOAT",
                _ if dtype.is_integer() => "INTEGER",
                _ => "BOOLEAN",
            };
            let element = parameters::type_name(dtype);
            source
                .options
                .extend([format!("-DELEMENT={element}"), format!("-DELEMENT_IS_{class}")]);
        }
        source
            .options
            .extend(options.iter().zip(self.2).map(|(name, it)| format!("-D{name}={it}")));
        source
    }
}

/// A source that may include the plugin's headers.
pub fn with_headers<'a>(name: &'a str, text: &'a str) -> Source<'a> {
    static PARAMETERS: LazyLock<String> = LazyLock::new(parameters::header);
    let headers = [HEADERS, &[("parameters.cuh", &PARAMETERS)]].concat();
    // NVRTC would take a generic lambda for host code.
    let mut options = vec!["--device-as-default-execution-space".into()];
    options.extend(text.contains("elementwise.cuh").then(|| "--fmad=false".into()));
    Source { name, text, headers, options }
}
