//! Writes ONNX's messages by hand, with the field numbers of `onnx.proto`.

fn varint(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    [&[number << 3 | 2], &varint(content.len())[..], &content].concat()
}

fn int32_weight(name: &str, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let dims: Vec<_> = shape.iter().flat_map(|&size| [vec![0x08], varint(size)].concat()).collect();
    field(5, &[&dims, b"\x10\x06", &field(8, &[name.as_bytes()]), data])
}

/// An int32 initializer whose data is in the model.
pub fn inline(name: &str, shape: &[usize], data: &[u8]) -> Vec<u8> {
    int32_weight(name, shape, &field(9, &[data]))
}

/// An int32 initializer whose data is in another file.
pub fn external(name: &str, shape: &[usize], location: &str, offset: usize) -> Vec<u8> {
    let entry =
        |key: &[u8], value: &str| field(13, &[&field(1, &[key]), &field(2, &[value.as_bytes()])]);
    let place = [entry(b"location", location), entry(b"offset", &offset.to_string())].concat();
    int32_weight(name, shape, &[&place[..], b"\x70\x01"].concat())
}

pub fn node(op: &str, inputs: &[&str], output: &str) -> Vec<u8> {
    let inputs: Vec<_> = inputs.iter().flat_map(|name| field(1, &[name.as_bytes()])).collect();
    field(1, &[&inputs, &field(2, &[output.as_bytes()]), &field(4, &[op.as_bytes()])])
}

pub fn output(name: &str) -> Vec<u8> {
    field(12, &[&field(1, &[name.as_bytes()])])
}

/// A model of opset 17 whose graph has these parts.
pub fn model(parts: &[Vec<u8>]) -> Vec<u8> {
    [b"\x08\x08".to_vec(), field(7, &[&parts.concat()]), field(8, &[b"\x10\x11"])].concat()
}

/// An int32 input.
#[allow(dead_code, reason = "only some of the suites that share this file need it")]
pub fn input(name: &str, shape: &[usize]) -> Vec<u8> {
    let dims: Vec<_> = shape.iter().flat_map(|&size| field(1, &[b"\x08", &varint(size)])).collect();
    let tensor = field(1, &[b"\x08\x06", &field(2, &[&dims])]);
    field(11, &[&field(1, &[name.as_bytes()]), &field(2, &[&tensor])])
}
