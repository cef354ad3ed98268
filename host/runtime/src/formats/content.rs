//! Tells what a file really is from its bytes, and says so when it is not what was wanted.

use super::TENSOR_FILE;
use super::onnx::outline::{Message, Outline};
use crate::Error;
use crate::plugin::secrets;

/// How much of a file's start is looked at to tell text from binary data.
pub(super) const SAMPLE: usize = 512;
/// How much of a text's start is looked at to tell its format.
const TEXT_SAMPLE: usize = 32 << 10;

/// What a file holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Npy,
    /// Any zip archive but `torch.save`'s.
    Zip,
    Safetensors,
    /// The JSON that says which of several `.safetensors` files holds each tensor.
    ShardIndex,
    OnnxTensor,
    OnnxModel,
    TensorFlowModel,
    Torch,
    Pickle,
    Empty,
    LfsPointer,
    Html,
    Xml,
    /// Other text, with its first words.
    Text(String),
    /// A format that is known by its signature, with its description and the remedy.
    Foreign(&'static str, &'static str),
    Unknown,
}

const UNPACK: &str = "decompress it first";
const CONVERT: &str = "convert a model to ONNX, and save tensors with numpy.savez";
const DECODE: &str = "decode it into an array, and save that with numpy.save";

/// Offset, signature, description, remedy.
const SIGNATURES: &[(usize, &[u8], &str, &str)] = &[
    (0, b"\x1f\x8b\x08", "a gzip file", UNPACK),
    (0, b"\x28\xb5\x2f\xfd", "a Zstandard file", UNPACK),
    (0, b"\xfd7zXZ\0", "an xz file", UNPACK),
    (257, b"ustar", "a tar archive", "unpack it first"),
    (0, b"\x89HDF\r\n", "an HDF5 file", CONVERT),
    (0, b"GGUF", "a GGUF model", CONVERT),
    (4, b"TFL3", "a TensorFlow Lite model", CONVERT),
    (4, b"ORTM", "a model in ONNX Runtime's own .ort format", "use the .onnx it was made from"),
    (0, b"\x89PNG\r\n", "a PNG image", DECODE),
    (0, b"\xff\xd8\xff", "a JPEG image", DECODE),
    (
        0,
        &[0; 32],
        "a file that starts with zeros, as an unfinished download does",
        "fetch it again",
    ),
];

/// The start of `torch.save`'s older format: a pickle of its magic number.
const TORCH_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

impl Content {
    pub(super) fn of(bytes: &[u8]) -> Self {
        match bytes {
            [] => return Self::Empty,
            [0x93, rest @ ..] if b"NUMPY".iter().zip(rest).all(|(a, b)| a == b) => {
                return Self::Npy;
            }
            [b'P', b'K', 3, 4, ..] if is_torch_archive(bytes) => return Self::Torch,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => return Self::Zip,
            // The header's length can look like any signature, so this comes before them.
            [_, _, _, 0..=7, 0, 0, 0, 0, b'{', ..] => return Self::Safetensors,
            [0x80, 2..=5, ..] if holds(&bytes[..bytes.len().min(SAMPLE)], TORCH_MAGIC) => {
                return Self::Torch;
            }
            [0x80, 2..=5, ..] => return Self::Pickle,
            _ => {}
        }
        if let Some(text) = Self::of_text(bytes) {
            return text;
        }
        // A tensor's data can hold a signature by chance, which a whole message outweighs.
        let outline = Outline::of(bytes);
        let message = outline.message.map(|message| match message {
            Message::Tensor => Self::OnnxTensor,
            Message::Model => Self::OnnxModel,
            Message::TensorFlow => Self::TensorFlowModel,
        });
        let foreign = (SIGNATURES.iter())
            .find(|(at, signature, ..)| bytes.get(*at..).is_some_and(|b| b.starts_with(signature)))
            .map(|&(_, _, what, remedy)| Self::Foreign(what, remedy));
        let known = if outline.whole { message.or(foreign) } else { foreign.or(message) };
        // With an impossible length, a safetensors header still starts in its place.
        let header = bytes.get(8..10) == Some(b"{\"");
        known.unwrap_or(if header { Self::Safetensors } else { Self::Unknown })
    }

    /// What a file holds, if that does not depend on what follows this start of it.
    pub(super) fn of_start(start: &[u8]) -> Option<Self> {
        let outline = Outline::of(start);
        let may_be_message = outline.message.is_some() || outline.whole || outline.needs.is_some();
        match Self::of(start) {
            Self::OnnxTensor | Self::OnnxModel | Self::TensorFlowModel => None,
            Self::Foreign(..) | Self::Unknown if may_be_message => None,
            content => Some(content),
        }
    }

    /// Whether this is what a failed download leaves, which raw weights never are.
    pub(super) fn is_placeholder(&self) -> bool {
        matches!(self, Self::LfsPointer | Self::Html | Self::Xml)
    }

    /// Whether no model or tensor file starts like this.
    pub(super) fn is_foreign(&self) -> bool {
        self.is_placeholder() || matches!(self, Self::Text(_) | Self::Foreign(..))
    }

    /// What kind of text the bytes are, if they start as text.
    pub(super) fn of_text(bytes: &[u8]) -> Option<Self> {
        let sample = &bytes[..bytes.len().min(SAMPLE)];
        let sample = sample.strip_prefix(b"\xef\xbb\xbf").unwrap_or(sample);
        // The sample may end inside a character, and a page may be in a legacy encoding.
        let text = sample.utf8_chunks().next()?.valid();
        let start = text.trim_start().to_ascii_lowercase();
        let plain = text.len() + 3 >= sample.len()
            && !start.is_empty()
            && !text.contains(|c: char| c.is_control() && !c.is_ascii_whitespace());
        let markup = |tag| start.starts_with('<') && start.contains(tag);
        if start.starts_with("version https://git-lfs") {
            Some(Self::LfsPointer)
        } else if ["<!doctype html", "<html", "<head>", "<body"].into_iter().any(markup) {
            Some(Self::Html)
        } else if start.starts_with("<?xml") {
            Some(Self::Xml)
        } else if !plain {
            None
        } else if start.starts_with('{') && holds(bytes, b"\"weight_map\"") {
            Some(Self::ShardIndex)
        } else {
            // Past the sample, there may be the `@` that ends a password.
            let text =
                format!("{}{}", text.trim_start(), if bytes.len() > SAMPLE { "@" } else { "" });
            let line = secrets::hide_in_text(text.lines().next().unwrap_or(""), []);
            Some(text_model(bytes).unwrap_or_else(|| Self::Text(line.chars().take(60).collect())))
        }
    }

    /// The error for finding this where `wanted` should be.
    pub(super) fn in_place_of(&self, wanted: &str) -> Error {
        const AS_INPUT: &str = "give the model first, and tensor files as its inputs";
        let text;
        let (what, remedy) = match self {
            Self::Npy => ("a NumPy .npy tensor", AS_INPUT),
            Self::Zip => (
                "a zip archive, such as a NumPy .npz",
                "give a .npz as an input, or unpack the model from the archive",
            ),
            Self::Safetensors => (
                "a .safetensors file, which has tensors but no graph",
                "give it as an input, or export the model with torch.onnx.export",
            ),
            Self::ShardIndex => (
                "the index of a sharded .safetensors checkpoint, which has tensors but no graph",
                "give it as an input, or export the model with torch.onnx.export",
            ),
            Self::OnnxTensor => ("an ONNX .pb tensor", AS_INPUT),
            Self::OnnxModel => ("an ONNX model", AS_INPUT),
            Self::TensorFlowModel => ("a TensorFlow model", "convert it with tf2onnx"),
            Self::Torch => (
                "a PyTorch file from torch.save",
                "export a model with torch.onnx.export, \
                 and save tensors with safetensors.torch.save_file",
            ),
            Self::Pickle => ("a Python pickle", CONVERT),
            Self::Empty => ("an empty file", "download or save it again"),
            Self::LfsPointer => ("a Git LFS pointer", "fetch the real file with `git lfs pull`"),
            Self::Html => ("an HTML page", "download the raw file, not the page that shows it"),
            Self::Xml => ("an XML document, such as a server's error", "download it again"),
            Self::Text(start) => {
                text = format!("text that starts {start:?}");
                match wanted == TENSOR_FILE {
                    true => (&*text, "check the path, or save the numbers with numpy.save"),
                    false => (&*text, "check the path, or download it again"),
                }
            }
            Self::Foreign(what, remedy) => (*what, *remedy),
            Self::Unknown => ("data of an unknown format", "check the path, or download it again"),
        };
        Error::invalid(format!("is {what}, not {wanted}; {remedy}"))
    }
}

/// Whether `part` is among the first kilobytes.
fn holds(bytes: &[u8], part: &[u8]) -> bool {
    bytes[..bytes.len().min(TEXT_SAMPLE)].windows(part.len()).any(|window| window == part)
}

/// Which of the three text formats that `onnx.save` writes a model is in, if any.
fn text_model(bytes: &[u8]) -> Option<Content> {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(TEXT_SAMPLE)]);
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let dense: String = lines.flat_map(str::split_whitespace).collect();
    let has = |keys: &[&str]| keys.iter().any(|key| dense.contains(key));
    let (what, remedy) = match dense.trim_start_matches('\u{feff}').chars().next()? {
        '{' if has(&["\"ir_version\":", "\"irVersion\":"]) => (
            "a model in ONNX's JSON text format",
            "convert it with onnx.save(onnx.load(PATH, format=\"json\"), \"model.onnx\")",
        ),
        '<' if has(&["<ir_version:", ",ir_version:", "opset_import:["]) => (
            "a model in ONNX's onnxtxt text format",
            "convert it with onnx.save(onnx.load(PATH, format=\"onnxtxt\"), \"model.onnx\")",
        ),
        _ if dense.starts_with("ir_version:") || has(&["graph{node{", "opset_import{"]) => (
            "a model in ONNX's textproto text format",
            "convert it with onnx.save(onnx.load(PATH, format=\"textproto\"), \"model.onnx\")",
        ),
        _ => return None,
    };
    Some(Content::Foreign(what, remedy))
}

/// Whether a zip archive's first member is the pickle that `torch.save` starts with.
fn is_torch_archive(bytes: &[u8]) -> bool {
    let Some(&[low, high]) = bytes.get(26..28) else { return false };
    let name = bytes.get(30..30 + usize::from(u16::from_le_bytes([low, high])));
    name.is_some_and(|name| name.ends_with(b"/data.pkl"))
}
