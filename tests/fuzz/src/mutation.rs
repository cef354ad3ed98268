//! Random changes to an input: to its bytes, or to what the graph in it says.

use fastrand::Rng;
use plugbay::DType;
use prost::Message;

use crate::graphs::{self, CONSTANT, DTYPES, KNOWN_DTYPE, KNOWN_RANK};
use crate::proto::{self, kind};

/// Text that means something in one of the inputs.
const WORDS: &[&str] = &[
    "/",
    "..",
    "://",
    "!/",
    "%2F",
    "%",
    "?",
    "#",
    "@",
    "*",
    "**",
    "[",
    "]",
    "{",
    "}",
    ",",
    "\\",
    "\0",
    "\u{1}",
    "\u{7f}",
    "ä",
    "9999999999999999999",
    "-1",
    "0",
];

/// The values of ops' string attributes.
const CHOICES: &str = "SAME_UPPER SAME_LOWER VALID NOTSET nearest linear cubic reflect edge wrap \
    constant tf_crop_and_resize align_corners asymmetric half_pixel not_larger not_smaller add mul \
    max min avg none mean sum reverse bidirectional border reflection CRD tanh ...->... i,i ii->i";

fn pick<'a, T>(items: &'a mut [T], random: &mut Rng) -> Option<&'a mut T> {
    items.get_mut(random.usize(..items.len().max(1)))
}

/// How many changes to make at once.
fn changes(random: &mut Rng) -> std::ops::Range<u8> {
    0..random.choice([1, 1, 2, 2, 3, 5]).unwrap()
}

pub fn of_bytes(input: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for _ in changes(random) {
        let [at, other] = [(); 2].map(|()| random.usize(..=bytes.len()));
        let new = match random.u8(..4) {
            0 => vec![random.u8(..)],
            1 => vec![bytes.get(at).map_or(0, |byte| byte ^ 1 << random.u8(..8))],
            2 => random.choice(WORDS).unwrap().as_bytes().to_vec(),
            _ => bytes[other..].iter().copied().take(random.usize(..30)).collect(),
        };
        // Changes that keep the length get past the framing most often.
        let old = if random.u8(..4) > 0 { new.len() } else { random.usize(..3) };
        bytes.splice(at..(at + old).min(bytes.len()), new);
    }
    bytes
}

fn integer(random: &mut Rng) -> i64 {
    let power = 1_i64 << random.choice([6, 8, 12, 16, 20, 24, 30, 31, 31, 32, 40, 60, 62]).unwrap();
    match random.u8(..12) {
        0 => 0,
        1..=4 => random.i64(-2..6),
        5..=7 => power,
        8 => power - 1,
        9 => -power,
        10 => i64::MAX - random.i64(0..2),
        _ => i64::MIN + random.i64(0..2),
    }
}

fn number(random: &mut Rng) -> f64 {
    let odd = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e-40, 1e-7, 0.5, 1e14, 3e38, -3e38];
    if random.bool() { integer(random) as f64 } else { random.choice(odd).unwrap() }
}

/// Changes, adds or removes one of a list's items, or changes them all.
fn of_list<T: Clone>(list: &mut Vec<T>, new: T, random: &mut Rng) {
    let at = random.usize(..=list.len());
    match random.u8(..16) {
        0 if at < list.len() => _ = list.remove(at),
        1 => list.insert(at, new),
        2 => list.resize(random.choice([0, 1, 9, 33, 64]).unwrap(), new),
        3..=5 => list.fill(new),
        _ => match pick(list, random) {
            Some(old) => *old = new,
            None => list.push(new),
        },
    }
}

/// For an input of [`graphs`].
pub fn of_graph(input: &[u8], random: &mut Rng) -> Vec<u8> {
    let Ok(mut model) = proto::Model::decode(input) else { return of_bytes(input, random) };
    model.ir_version = random.i64(8..10);
    for _ in changes(random) {
        match (random.u8(..20), &mut model.graph, pick(&mut model.opset_import, random)) {
            (0, _, Some(opset)) => opset.version = random.i64(7..30),
            (_, Some(graph), _) => _ = change_graph(graph, random),
            _ => {}
        }
    }
    model.encode_to_vec()
}

fn change_graph(graph: &mut proto::Graph, random: &mut Rng) -> Option<()> {
    let mut tensors: Vec<_> = graph.initializer.iter_mut().map(|it| &mut it.fields).collect();
    match random.u8(..16) {
        // Sizes and types that agreed still do, so the change reaches past the op's checks.
        0..=2 => {
            let old = *pick(&mut pick(&mut tensors, random)?.dims, random)?;
            let new = integer(random).saturating_abs();
            let sizes = tensors.into_iter().flat_map(|tensor| &mut tensor.dims);
            sizes.filter(|size| **size == old).for_each(|size| *size = new);
        }
        3 => {
            let (old, new) = (pick(&mut tensors, random)?.data_type, random.choice(DTYPES)?.0);
            tensors.into_iter().filter(|it| it.data_type == old).for_each(|it| it.data_type = new);
        }
        4 => {
            let known = random.choice([CONSTANT, KNOWN_RANK])?;
            tensors.into_iter().for_each(|tensor| tensor.data_location = known);
        }
        5 => pick(&mut tensors, random)?.data_location = random.i32(CONSTANT..=KNOWN_DTYPE),
        6..=9 => change_tensor(pick(&mut tensors, random)?, random)?,
        10 => {
            let made = graph.node.iter().flat_map(|node| &node.output);
            let names = tensors.iter().map(|tensor| &tensor.name).chain(made).cloned();
            let name = random.choice(names.chain([String::new()]).collect::<Vec<_>>())?;
            of_list(&mut pick(&mut graph.node, random)?.input, name, random);
        }
        11 if random.u8(..4) == 0 => {
            let name = format!("output {}", random.u16(..));
            pick(&mut graph.node, random)?.output.push(name.clone());
            graph.output.push(proto::ValueInfo { name, ..Default::default() }.encode_to_vec());
        }
        _ => {
            let node = pick(&mut graph.node, random)?;
            change_attribute(pick(&mut node.attribute, random)?, random)?;
        }
    }
    Some(())
}

fn change_tensor(tensor: &mut proto::TensorFields, random: &mut Rng) -> Option<()> {
    match random.u8(..10) {
        0..=3 => of_list(&mut tensor.dims, integer(random).saturating_abs(), random),
        4 => tensor.data_type = random.choice(DTYPES)?.0,
        _ => {
            let dtype = graphs::dtype(tensor)?;
            let new = match dtype {
                DType::F32 => (number(random) as f32).to_bits().to_le_bytes().to_vec(),
                DType::F64 => number(random).to_le_bytes().to_vec(),
                _ => integer(random).to_le_bytes()[..dtype.size()].to_vec(),
            };
            let data = tensor.raw_data.take().unwrap_or_default();
            let mut elements = data.chunks(dtype.size()).collect();
            of_list(&mut elements, &new[..], random);
            tensor.raw_data = Some(elements.concat().into());
        }
    }
    Some(())
}

fn change_attribute(attribute: &mut proto::Attribute, random: &mut Rng) -> Option<()> {
    // Outside a function, a reference is left out. Seeds hold an op's other attributes that way.
    attribute.ref_attr_name = if random.u8(..12) == 0 { "absent" } else { "" }.into();
    match attribute.kind {
        kind::INT => attribute.i = Some(integer(random)),
        kind::FLOAT => attribute.f = Some(number(random) as f32),
        kind::INTS => of_list(&mut attribute.ints, integer(random), random),
        kind::FLOATS => of_list(&mut attribute.floats, number(random) as f32, random),
        kind::STRING if random.u8(..4) == 0 => {
            attribute.s = Some(of_bytes(attribute.s.as_deref()?, random));
        }
        kind::STRING => {
            attribute.s = Some(random.choice(CHOICES.split(' ').collect::<Vec<_>>())?.into());
        }
        kind::STRINGS => of_list(&mut attribute.strings, b"Affine".to_vec(), random),
        kind::TENSOR => change_tensor(&mut attribute.t.as_mut()?.fields, random)?,
        kind::GRAPH => {
            let mut graph = proto::Graph::decode(attribute.g.clone()?).ok()?;
            change_graph(&mut graph, random)?;
            attribute.g = Some(graph.encode_to_vec().into());
        }
        _ => {}
    }
    Some(())
}
