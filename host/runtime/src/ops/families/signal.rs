//! Fourier transforms, and the windows and filters that go with them.

use std::f64::consts::TAU;

use smallvec::smallvec;

use super::*;
use crate::ir::dtype_from_onnx;

pub(super) fn ops() -> Vec<Definition> {
    let text = "X [outer, n, inner, 1 or 2]; length [1], host-valued int64 → Y [outer, m, inner, 2], the transform along n \
                of X cut or zero-padded to that length. The last axis holds real and imaginary parts. m is the length, or \
                length / 2 + 1 if `onesided`. With `inverse` too, it is X that is one-sided, m is the length, and Y's last \
                axis is 1. An inverse is divided by the length.";
    let dft = [data("input"), host("dft_length").optional(), host("axis").optional()];
    let stft = [
        data("signal"),
        host("frame_step"),
        data("window").optional(),
        host("frame_length").optional(),
    ];
    let mel = ["num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz"];
    let window = |name| {
        Definition::composite(name, [host("size")], window)
            .attribute("periodic", 1)
            .attribute("output_datatype", 1)
    };
    vec![
        Definition::new(
            "DFT",
            20,
            dft,
            infer_dft,
            Action::Kernel(Arrange::With(arrange_dft), text),
        )
        .attribute("inverse", 0)
        .shown()
        .attribute("onesided", 0)
        .shown()
        .with("axis", Presence::Optional, 0)
        .upgrade(20, |b, op, inputs| {
            let axis = b.constant(Array::scalar(op.get("axis").map_or(1, |_| op.int("axis"))));
            let kept = ["inverse", "onesided"].map(|name| (name, op.int(name).into()));
            let op = Op::new(op.definition.clone(), &kept, 1)?;
            b.apply(op, &[inputs[0], optional(inputs, 1), Some(axis)]).map(Some)
        })
        .lower(|_, op, inputs| match (op.get("axis"), optional(inputs, 2)) {
            (Some(_), None) => {
                Err(Error::invalid("from opset 20, axis is an input and not an attribute"))
            }
            _ => Ok(None),
        }),
        Definition::composite("STFT", stft, short_time).attribute("onesided", 1),
        window("HannWindow"),
        window("BlackmanWindow"),
        (window("HammingWindow").since(29).attribute("alpha", f64::from(0.54_f32)))
            .attribute("beta", f64::from(0.46_f32))
            .upgrade(29, |b, op, inputs| {
                let mut op = op.clone();
                op.set("alpha", 25.0 / 46.0);
                op.set("beta", 21.0 / 46.0);
                b.apply(op, inputs).map(Some)
            }),
        Definition::composite("MelWeightMatrix", mel.map(host), |b, op, inputs| {
            let infer = |site: &Site<'_>| Type::one(mel_dtype(site), &mel_shape(site)?[..]);
            let weights =
                b.private_op(op, "weights", inputs).table(infer, |site| match mel_dtype(site) {
                    DType::F32 => mel_weights(site, |weight| weight as f32),
                    _ => mel_weights(site, |weight| weight),
                })?;
            gives(b.cast(weights, dtype_from_onnx(op.int("output_datatype"))?))
        })
        .attribute("output_datatype", 1),
    ]
}

/// A host-valued input that counts something, or [`UNKNOWN`]; `default` if it is left out.
pub(super) fn count(site: &Site<'_>, index: usize, least: i64, default: i64) -> Result<i64> {
    match (site.optional(index), site.integer(index)?) {
        (None, _) => Ok(default),
        (_, Some(value)) if value < least => {
            let name = &site.op.definition.inputs[index].name;
            Err(Error::invalid(format!("{name} must be at least {least}, but is {value}")))
        }
        (_, value) => Ok(value.unwrap_or(UNKNOWN)),
    }
}

/// The axis of a DFT, if that is known, and its length.
fn transformed(site: &Site<'_>) -> Result<(Option<usize>, i64)> {
    let (sizes, one_sided, inverse) =
        (site.input(0).shape, site.op.int("onesided") != 0, site.op.int("inverse") != 0);
    let (parts, wanted): (&[i64], _) = match (one_sided, inverse) {
        (false, _) => (&[1, 2], "1 or 2"),
        (true, false) => (&[1], "1, for a onesided transform"),
        (true, true) => (&[2], "2, for a onesided inverse"),
    };
    if !matches!(sizes, [_, .., last] if *last == UNKNOWN || parts.contains(last)) {
        return Err(Error::invalid(format!(
            "the signal is {}, but needs a last axis of size {wanted}",
            Shown(sizes)
        )));
    }
    let axis = site.optional(2).map_or(Ok(Some(-2)), |_| site.integer(2))?;
    let axis = axis.map(|axis| shape::axis(axis, sizes.len())).transpose()?;
    if axis == Some(sizes.len() - 1) {
        return Err(Error::invalid("axis names the last, which holds real and imaginary parts"));
    }
    let own = match axis.map_or(UNKNOWN, |axis| sizes[axis]) {
        n @ 0.. if one_sided && inverse => (n - 1).max(0).saturating_mul(2),
        n => n,
    };
    match count(site, 1, 1, own)? {
        0 => Err(Error::invalid(format!("the signal {} is too short to transform", Shown(sizes)))),
        length => Ok((axis, length)),
    }
}

fn infer_dft(site: &Site<'_>) -> Result<Types> {
    let (mut sizes, (axis, length)) = (Dims::from_slice(site.input(0).shape), transformed(site)?);
    let (size, parts) = match (site.op.int("onesided") != 0, site.op.int("inverse") != 0) {
        (true, true) => (length, 1),
        (true, false) if length != UNKNOWN => (length / 2 + 1, 2),
        _ => (length, 2),
    };
    match axis {
        Some(axis) => sizes[axis] = size,
        None => sizes.fill(UNKNOWN),
    }
    sizes.last_mut().into_iter().for_each(|last| *last = parts);
    Type::one(site.dtype(Takes::Floats)?, sizes)
}

fn arrange_dft(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let (axis, length) = transformed(site)?;
    let folded = |sizes: &[i64]| {
        let (signal, parts) = sizes.split_at(sizes.len() - 1);
        [&axis.map_or([UNKNOWN; 3], |axis| around(signal, axis..axis + 1)), parts].concat()
    };
    arrangement(
        [Feed::reshape(&folded(site.input(0).shape)), Feed::Ints(smallvec![length])],
        &folded(output),
    )
}

/// The shape of the signal as overlapping frames.
fn frames(site: &Site<'_>) -> Result<Types> {
    site.expect_shape(0, &[UNKNOWN; 3]).and(site.expect_shape(2, &[UNKNOWN]))?;
    let signal = site.input(0).shape;
    let step = count(site, 1, 1, 1)?;
    let length = count(site, 3, 1, site.optional(2).map_or(signal[1], |window| window.shape[0]))?;
    site.expect_shape(2, &[length])?;
    let frames = match [signal[1], length, step] {
        sizes if !shape::is_known(&sizes) => UNKNOWN,
        [samples, ..] if samples < length => {
            return Err(Error::invalid(format!(
                "a frame of {length} samples is longer than the signal, of {samples}"
            )));
        }
        [samples, ..] => (samples - length) / step + 1,
    };
    Type::one(site.dtype(Takes::Floats)?, &[signal[0], frames, length, signal[2]][..])
}

fn short_time(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let dtype = b.takes(op, inputs, Takes::Floats)?;
    let mut inputs = inputs.to_vec();
    for data in inputs.iter_mut().step_by(2).flatten() {
        *data = b.single(*data)?;
    }
    // PyTorch exports a real signal without its last axis, and ONNX Runtime takes that.
    if let Some(signal) = inputs[0].filter(|&signal| b.rank_of(signal).is_ok_and(|rank| rank == 2))
    {
        inputs[0] = Some(b.with_axes(signal, 2, 1)?);
    }
    let mut x = b.private_op(op, "frames", &inputs).view(frames, |site, layout, types| {
        Ok(smallvec![layout.frames(&types[0].shape, count(site, 1, 1, 1)?)])
    })?;
    if let Some(window) = optional(&inputs, 2) {
        x = formula!(b, Mul(x, { b.with_axes(window, 1, 1)? }))?;
    }
    let y = b.call_with("DFT", &[x], &[("onesided", op.int("onesided").into())])?;
    gives(b.cast(y, dtype))
}

fn window(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let infer = |site: &Site<'_>| Type::one(DType::F64, &[count(site, 0, 0, 0)?][..]);
    let weights = b.private_op(op, "weights", inputs).table(infer, |site| {
        let (op, size) = (site.op, count(site, 0, 0, 0)?);
        let [level, first, second] = match &op.definition.name {
            name if name.starts_with("Hann") => [0.5, 0.5, 0.0],
            name if name.starts_with("Blackman") => [0.42, 0.5, 0.08],
            _ => [op.float("alpha"), op.float("beta"), 0.0],
        };
        let period = (size - i64::from(op.int("periodic") == 0)) as f64;
        tabulate(&[size], |at| {
            let cosine = (TAU * at as f64 / period).cos();
            level - first * cosine + second * (2.0 * cosine * cosine - 1.0)
        })
    })?;
    gives(b.cast(weights, dtype_from_onnx(op.int("output_datatype"))?))
}

fn mel_shape(site: &Site<'_>) -> Result<[i64; 2]> {
    let length = count(site, 1, 1, 1)?;
    Ok([if length == UNKNOWN { UNKNOWN } else { length / 2 + 1 }, count(site, 0, 0, 0)?])
}

/// The dtype that the weights are made in, before they are cast.
fn mel_dtype(site: &Site<'_>) -> DType {
    match dtype_from_onnx(site.op.int("output_datatype")) {
        Ok(DType::F32) => DType::F32,
        _ => DType::F64,
    }
}

/// Triangles whose corners are evenly spaced in mels, and then rounded down to whole bins.
fn mel_weights<T: crate::Element>(site: &Site<'_>, narrow: fn(f64) -> T) -> Result<Option<Array>> {
    if !site.is_settled() {
        return Ok(None);
    }
    let (sizes, length, rate) = (mel_shape(site)?, count(site, 1, 1, 1)?, count(site, 2, 1, 1)?);
    let bin = |hertz: f64| ((length as f64 + 1.0) * hertz / rate as f64).floor();
    let [Some(low), Some(high)] = [3, 4].map(|index| site.input(index).value?.only_number()) else {
        return Err(Error::invalid("each edge must be a single frequency"));
    };
    if !(0.0 <= low && low <= high && bin(high) <= sizes[0] as f64) {
        return Err(Error::invalid(format!(
            "the edges {low:?} and {high:?} must be two rising frequencies, from 0 to half of the sample rate {rate}"
        )));
    }
    let [low, high] = [low, high].map(|hertz| (hertz / 700.0).ln_1p());
    let corner =
        |at: i64| bin(700.0 * (low + at as f64 * (high - low) / (sizes[1] as f64 + 2.0)).exp_m1());
    // As plain bytes, it can be handed to the caller with no copy.
    let size = shape::byte_size(T::DTYPE, &sizes)?;
    let mut weights = bytemuck::try_zeroed_vec::<u8>(size).map_err(|()| {
        let message = format!("there is no memory for a table of {size} bytes");
        Error::new(crate::Code::ResourceExhausted, message)
    })?;
    let [rows, columns] = sizes.map(|size| size as usize);
    let [mut left, mut peak] = [0, 1].map(corner);
    for column in 0..columns {
        let right = corner(column as i64 + 2);
        for row in left as usize..rows.min((right as usize).saturating_add(1)) {
            let (at, foot) = (row as f64, if (row as f64) < peak { left } else { right });
            let weight = if at == peak { 1.0 } else { ((at - foot) / (peak - foot)).abs() };
            weights[(row * columns + column) * size_of::<T>()..][..size_of::<T>()]
                .copy_from_slice(bytemuck::bytes_of(&narrow(weight)));
        }
        (left, peak) = (peak, right);
    }
    Array::from_bytes(T::DTYPE, &sizes, weights).map(Some)
}
