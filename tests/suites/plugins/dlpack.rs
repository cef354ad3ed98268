//! DLPack, against a producer and a consumer that are written here from its specification.
//! `tests/python/test_dlpack_cuda.py` covers CUDA.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use plugbay::dlpack::{self, Copying, ExportOptions, Format, Location, Managed, Stream};
use plugbay::{Array, Code, Device, Function, Tensor};
use plugbay_tests::isolated;

use crate::rig::queue::Queue;
use crate::rig::*;

#[derive(Clone, Copy)]
#[repr(C)]
struct DlTensor {
    data: *mut u8,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

#[repr(C)]
struct Legacy(DlTensor, *mut c_void, Deleter);

#[repr(C)]
struct Versioned([u32; 2], *mut c_void, Deleter, u64, DlTensor);

/// Owns the floats 0 to 23, which it overwrites when they are given back.
struct Producer {
    words: Vec<f32>,
    /// The bytes before the first float.
    skew: usize,
    deleted: Arc<AtomicUsize>,
}

/// What the deleter frees, and where it reports.
struct Context(*mut [f32], Vec<i64>, Arc<AtomicUsize>);

impl Producer {
    fn new(skew: usize) -> Self {
        let mut words = vec![0.0_f32; 25];
        for value in 0..24 {
            // SAFETY: the skew is less than the spare word.
            unsafe { words.as_mut_ptr().add(value).byte_add(skew).write_unaligned(value as f32) };
        }
        Self { words, skew, deleted: Arc::default() }
    }

    fn address(&self) -> *const u8 {
        self.words.as_ptr().cast()
    }

    fn deletions(&self) -> usize {
        self.deleted.load(SeqCst)
    }

    fn vector(&mut self) -> Managed {
        self.lend(Format::Versioned, (0, &[24], None), |_| ())
    }

    /// `first` counts elements.
    fn lend(
        &mut self,
        format: Format,
        (first, shape, strides): (usize, &[i64], Option<&[i64]>),
        edit: impl FnOnce(&mut Versioned),
    ) -> Managed {
        unsafe fn finish(context: *mut c_void) {
            // SAFETY: the context was boxed below, and the producer outlives the call.
            unsafe {
                let context = Box::from_raw(context.cast::<Context>());
                (*context.0).fill(f32::NAN);
                context.2.fetch_add(1, SeqCst);
            }
        }
        unsafe extern "C" fn delete_legacy(managed: *mut c_void) {
            // SAFETY: it was boxed below.
            unsafe { finish(Box::from_raw(managed.cast::<Legacy>()).1) }
        }
        unsafe extern "C" fn delete_versioned(managed: *mut c_void) {
            // SAFETY: it was boxed below.
            unsafe { finish(Box::from_raw(managed.cast::<Versioned>()).1) }
        }
        let numbers = [shape, strides.unwrap_or(&[])].concat();
        let context = Context(&raw mut self.words[..], numbers, Arc::clone(&self.deleted));
        let tensor = DlTensor {
            data: context.0.cast(),
            device: [1, 0],
            ndim: shape.len() as i32,
            code: 2,
            bits: 32,
            lanes: 1,
            shape: context.1.as_ptr(),
            strides: strides.map_or(ptr::null(), |_| context.1[shape.len()..].as_ptr()),
            byte_offset: (self.skew + 4 * first) as u64,
        };
        let context = Box::into_raw(Box::new(context)).cast();
        let mut versioned = Versioned([1, 0], context, Some(delete_versioned), 0, tensor);
        edit(&mut versioned);
        let pointer: *mut c_void = match format {
            Format::Legacy => {
                Box::into_raw(Box::new(Legacy(versioned.4, context, Some(delete_legacy)))).cast()
            }
            _ => Box::into_raw(Box::new(versioned)).cast(),
        };
        // SAFETY: the struct has this format.
        unsafe { Managed::from_raw(NonNull::new(pointer).unwrap(), format) }
    }
}

/// Holds an export of floats, and calls its deleter when it is dropped.
struct Consumer {
    tensor: DlTensor,
    flags: u64,
    deleter: (Deleter, *mut c_void),
}

impl Consumer {
    fn new(tensor: &Tensor, edit: impl FnOnce(&mut ExportOptions)) -> plugbay::Result<Self> {
        let mut options = ExportOptions::default();
        edit(&mut options);
        let pointer = dlpack::export(tensor, &options)?.into_raw().as_ptr();
        // SAFETY: the struct has the format that was asked for.
        let (tensor, flags, deleter) = unsafe {
            if options.format == Format::Legacy {
                let Legacy(tensor, _, deleter) = pointer.cast::<Legacy>().read();
                (tensor, 0, deleter)
            } else {
                let Versioned(version, _, deleter, flags, tensor) =
                    pointer.cast::<Versioned>().read();
                assert_eq!(version[0], 1);
                (tensor, flags, deleter)
            }
        };
        assert_eq!((tensor.device, tensor.code, tensor.bits, tensor.lanes), ([1, 0], 2, 32, 1));
        Ok(Self { tensor, flags, deleter: (deleter, pointer) })
    }

    fn first(&self) -> *const u8 {
        self.tensor.data.wrapping_add(self.tensor.byte_offset as usize)
    }

    fn values(&self) -> Vec<f32> {
        let DlTensor { ndim, shape, strides, .. } = self.tensor;
        // SAFETY: the export is alive, and describes these elements.
        unsafe {
            let [shape, strides] =
                [shape, strides].map(|list| std::slice::from_raw_parts(list, ndim as usize));
            let read = |at: i64| self.first().cast::<f32>().offset(at as isize).read();
            positions(0, shape, strides).into_iter().map(read).collect()
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        // SAFETY: this is its one call.
        unsafe { self.deleter.0.unwrap()(self.deleter.1) }
    }
}

fn positions(first: i64, shape: &[i64], strides: &[i64]) -> Vec<i64> {
    shape.iter().zip(strides).fold(vec![first], |outer, (&size, &stride)| {
        outer.iter().flat_map(|start| (0..size).map(move |index| start + index * stride)).collect()
    })
}

/// The first element, the shape and the strides.
const LAYOUTS: &[(usize, &[i64], &[i64])] = &[
    (0, &[4, 6], &[6, 1]),
    (5, &[3, 2], &[2, 1]),
    (0, &[4, 6], &[1, 4]),
    (23, &[24], &[-1]),
    (13, &[3, 3], &[-6, 2]),
    (7, &[3, 4], &[0, 1]),
    (7, &[2, 2], &[0, 0]),
    (2, &[1, 3, 1], &[i64::MIN, 5, i64::MAX]),
    (9, &[], &[]),
];

fn cpu() -> Device {
    isolated().build().unwrap().device("cpu").unwrap()
}

/// Each piece of work is late enough for a missing wait to show.
fn slow(host_memory: &str) -> Queue {
    Queue::new(&[("kernels", "all"), ("delay_us", "3000"), ("host_memory", host_memory)])
}

#[test]
fn every_layout_is_imported_with_its_values_and_deleted_once() {
    let (shared, apart) = (slow("on"), slow("off"));
    for device in [cpu(), shared.device("queue"), apart.device("queue")] {
        for (index, &(first, shape, strides)) in LAYOUTS.iter().enumerate() {
            let format = [Format::Versioned, Format::Legacy][index % 2];
            for (skew, copying) in
                [(0, Copying::IfNeeded), (0, Copying::Always), (1, Copying::IfNeeded)]
            {
                let mut producer = Producer::new(skew);
                let managed = producer.lend(format, (first, shape, Some(strides)), |_| ());
                let tensor = dlpack::import(&device, managed, copying).unwrap();
                assert_eq!((tensor.shape(), tensor.device().name()), (shape, device.name()));
                let doubled = add(&device, &tensor, &tensor);
                drop(tensor);
                let expected = positions(first as i64, shape, strides);
                let expected: Vec<_> = expected.iter().map(|&at| 2.0 * at as f32).collect();
                assert_eq!(floats(&doubled), expected, "{strides:?} on {device:?}");
                device.synchronize().unwrap();
                assert_eq!(producer.deletions(), 1);
            }
        }
    }
}

#[test]
fn every_layout_comes_back_at_its_own_address() {
    let shared = slow("on");
    for (device, format) in [(cpu(), Format::Legacy), (shared.device("queue"), Format::Versioned)] {
        for &(first, shape, strides) in LAYOUTS {
            let mut producer = Producer::new(0);
            let managed = producer.lend(format, (first, shape, Some(strides)), |_| ());
            let tensor = dlpack::import(&device, managed, Copying::Never).unwrap();
            let consumer = Consumer::new(&tensor, |options| options.format = format).unwrap();
            drop(tensor);
            device.synchronize().unwrap();
            assert_eq!(consumer.first(), producer.address().wrapping_add(4 * first));
            let expected = positions(first as i64, shape, strides);
            assert_eq!(consumer.values(), expected.iter().map(|&at| at as f32).collect::<Vec<_>>());
            assert_eq!(producer.deletions(), 0);
            drop(consumer);
            device.synchronize().unwrap();
            assert_eq!(producer.deletions(), 1);
        }
    }
}

#[test]
fn null_strides_are_row_major_and_an_empty_tensor_needs_no_data() {
    let (cpu, mut producer) = (cpu(), Producer::new(0));
    let managed = producer.lend(Format::Legacy, (1, &[2, 2], None), |_| ());
    let square = dlpack::import(&cpu, managed, Copying::Never).unwrap();
    assert_eq!((square.strides(), floats(&square)), (&[2, 1][..], vec![1.0, 2.0, 3.0, 4.0]));

    let layout = (0, &[2, 0, 3][..], Some(&[i64::MAX; 3][..]));
    let managed = producer.lend(Format::Versioned, layout, |it| it.4.data = ptr::null_mut());
    let empty = dlpack::import(&cpu, managed, Copying::Never).unwrap();
    assert_eq!((empty.shape(), producer.deletions()), (&[2, 0, 3][..], 1));
    assert!(Consumer::new(&empty, |_| ()).unwrap().first().is_null());
}

#[test]
fn a_struct_that_cannot_be_used_is_refused_and_still_deleted() {
    type Edit = fn(&mut Versioned);
    let cases: [(Edit, Code, &str); 12] = [
        (|it| it.0 = [2, 1], Code::Unimplemented, "DLPack 2.1"),
        (|it| it.4.code = 5, Code::Unimplemented, "code 5"),
        (|it| it.4.lanes = 4, Code::Unimplemented, "4 lanes"),
        (|it| it.4.device = [4, 0], Code::Unimplemented, "(4, 0)"),
        (|it| it.4.device = [2, 1], Code::FailedPrecondition, "import it on cuda:1"),
        (|it| it.4.ndim = -1, Code::InvalidArgument, "-1 dimensions"),
        (|it| it.4.shape = ptr::null(), Code::InvalidArgument, "null shape"),
        (|it| it.4.shape = &-3, Code::InvalidArgument, "negative size"),
        (|it| it.4.strides = &(1 << 60), Code::InvalidArgument, "overflow"),
        (|it| it.4.data = ptr::null_mut(), Code::InvalidArgument, "data is null"),
        (|it| it.4.byte_offset = u64::MAX, Code::InvalidArgument, "outside all memory"),
        (|it| it.4.byte_offset = 2, Code::FailedPrecondition, "not aligned"),
    ];
    let cpu = cpu();
    for (edit, code, cause) in cases {
        let mut producer = Producer::new(0);
        let managed = producer.lend(Format::Versioned, (0, &[4], Some(&[1])), edit);
        assert_eq!(failure(dlpack::import(&cpu, managed, Copying::Never), &[cause]).code(), code);
        assert_eq!(producer.deletions(), 1, "{cause}");
    }
}

#[test]
fn the_deleter_waits_for_readers_on_every_stream() {
    let (rig, mut producer) = (slow("on"), Producer::new(0));
    let device = rig.device("queue");
    let other = device.new_stream().unwrap();
    let tensor = dlpack::import(&device, producer.vector(), Copying::Never).unwrap();
    let sums = [&device, &other].map(|stream| {
        (0..8).fold(add(stream, &tensor, &tensor), |sum, _| add(stream, &sum, &tensor))
    });
    drop(tensor);
    // An early deleter would have turned the input into NaNs.
    for sum in &sums {
        assert_eq!(floats(sum), (0..24).map(|at| 10.0 * at as f32).collect::<Vec<_>>());
    }
    other.synchronize().unwrap();
    device.synchronize().unwrap();
    assert_eq!(producer.deletions(), 1);
}

#[test]
fn shared_memory_is_never_an_output() {
    let rig = slow("on");
    for device in [cpu(), rig.device("queue")] {
        let mut producer = Producer::new(0);
        let imported = dlpack::import(&device, producer.vector(), Copying::Never).unwrap();
        let info = plugbay::ValueInfo::new("x", plugbay::DType::F32, [24]);
        let twice = Function::trace(&device, &[info], &["y"], |x| {
            let doubled = device.call("Add", &[&x[0], &x[0]], &[])?;
            Ok(vec![device.call("Exp", &[&doubled], &[])?])
        });
        let twice = twice.unwrap();
        let computed = add(&device, &imported, &imported);
        let consumer = Consumer::new(&computed, |_| ()).unwrap();
        for input in [&imported, &computed] {
            twice.call(&device, &[input]).unwrap();
        }
        // With its tensor gone, the block would be the next one to be handed out.
        drop(computed);
        floats(&device.call("Exp", &[&imported], &[]).unwrap());
        let values = |scale: f32| (0..24).map(|at| scale * at as f32).collect::<Vec<_>>();
        assert_eq!((&producer.words[..24], consumer.values()), (&values(1.0)[..], values(2.0)));
        drop(imported);
        device.synchronize().unwrap();
    }
}

#[test]
fn an_export_waits_for_queued_work_and_reports_its_faults() {
    let rig = slow("on");
    let device = rig.device("queue");
    let one = vector(&device, &[1.0, 2.0]);
    let sum = (0..9).fold(one.clone(), |sum, _| add(&device, &sum, &one));
    assert_eq!(Consumer::new(&sum, |_| ()).unwrap().values(), [10.0, 20.0]);

    let index = device.upload(&Array::vector([2_i64])).unwrap();
    let picked = device.call("Gather", &[&one, &index], &[]).unwrap();
    let spoilt = add(&device, &picked, &picked);
    assert_eq!(failure(Consumer::new(&spoilt, |_| ()), &["Gather"]).code(), Code::OutOfRange);
}

#[test]
fn an_export_is_read_only_unless_it_is_a_copy() {
    let (cpu, mut producer) = (cpu(), Producer::new(0));
    let tensor = dlpack::import(&cpu, producer.vector(), Copying::Never).unwrap();
    let shared = Consumer::new(&tensor, |_| ()).unwrap();
    let copied = Consumer::new(&tensor, |options| options.copying = Copying::Always).unwrap();
    assert_eq!((shared.flags, copied.flags, copied.values()), (1, 2, shared.values()));
    assert_ne!(copied.first(), shared.first());
    drop((tensor, shared));
    assert_eq!((producer.deletions(), copied.values()[23]), (1, 23.0));
}

#[test]
fn memory_that_anything_else_has_is_exported_only_as_a_copy() {
    let (cpu, mut producer) = (cpu(), Producer::new(0));
    let never = |it: &mut ExportOptions| it.copying = Copying::Never;
    let is_copied = |tensor: &Tensor| {
        let (is_refused, consumer) =
            (Consumer::new(tensor, never).is_err(), Consumer::new(tensor, |_| ()));
        assert_eq!(consumer.unwrap().flags, if is_refused { 2 } else { 1 });
        is_refused
    };
    let tensor = cpu.tensor_of(&[2], [1.0_f32, 2.0]).unwrap();
    assert!(!is_copied(&tensor));
    type Hold = fn(&Tensor) -> Box<dyn std::any::Any>;
    let holders: [Hold; 3] = [
        |it| Box::new(it.clone()),
        |it| Box::new(it.reshape(&[2, 1]).unwrap()),
        |it| Box::new(it.to_array().unwrap()),
    ];
    for hold in holders {
        let holder = hold(&tensor);
        assert!(is_copied(&tensor));
        drop(holder);
        assert!(!is_copied(&tensor));
    }
    assert!(is_copied(&cpu.upload(&Array::vector([1.0_f32])).unwrap()));
    let read_only = producer.lend(Format::Versioned, (0, &[24], None), |it| it.3 = 1);
    assert!(is_copied(&dlpack::import(&cpu, read_only, Copying::Never).unwrap()));
    let legacy =
        Consumer::new(&tensor, |it| (it.format, it.copying) = (Format::Legacy, Copying::Never));
    failure(legacy, &["read-only", "allow a copy"]);

    // An array never changes, even if it is taken while the memory is lent.
    let consumer = Consumer::new(&tensor, never).unwrap();
    assert_ne!(tensor.to_array().unwrap().bytes().as_ptr(), consumer.first());
}

#[test]
fn a_device_with_no_native_interface_exchanges_only_copies() {
    let (rig, mut producer) = (slow("off"), Producer::new(0));
    let device = rig.device("queue");
    assert_eq!((dlpack::location(&device), dlpack::stream(&device)), (None, None));
    failure(
        dlpack::import(&device, producer.vector(), Copying::Never),
        &["queue:0", "allow a copy"],
    );

    let tensor = vector(&device, &[1.0, 2.0]);
    failure(Consumer::new(&tensor, |_| ()), &["queue:0", "copy the tensor to the cpu"]);
    let on_cpu = |copying| {
        Consumer::new(&tensor, |it| (it.location, it.copying) = (Some(Location::CPU), copying))
    };
    failure(on_cpu(Copying::Never), &["allow a copy"]);
    let copy = on_cpu(Copying::IfNeeded).unwrap();
    assert_eq!((copy.flags, copy.values()), (2, vec![1.0, 2.0]));
}

#[test]
fn host_memory_takes_no_stream_and_no_other_location() {
    let tensor = vector(&cpu(), &[1.0]);
    // SAFETY: none of these is a `CUstream`.
    let [none, zero, legacy] = [-1, 0, 1].map(|number| unsafe { Stream::from_raw(number) });
    failure(zero, &["0 is not a stream"]);
    assert_eq!(Consumer::new(&tensor, |it| it.stream = none.ok()).unwrap().values(), [1.0]);
    failure(Consumer::new(&tensor, |it| it.stream = legacy.ok()), &["no stream"]);
    let gpu = Some(Location { device_type: 2, device_id: 0 });
    failure(Consumer::new(&tensor, |it| it.location = gpu), &["cpu:0", "(2, 0)"]);
}

#[test]
fn a_wrapper_shares_if_it_has_one_member() {
    let (rig, mut producer) = (slow("off"), Producer::new(0));
    let members = [rig.device("cpu"), rig.device("queue")];
    let (one, two) =
        (Device::parallel(&members[..1]).unwrap(), Device::parallel(&members).unwrap());
    let tensor = dlpack::import(&one, producer.vector(), Copying::Never).unwrap();
    assert_eq!(Consumer::new(&tensor, |_| ()).unwrap().first(), producer.address());

    let spread = dlpack::import(&two, producer.vector(), Copying::IfNeeded).unwrap();
    assert_eq!(floats(&spread.unpack().unwrap()[1])[23], 23.0);
    failure(Consumer::new(&spread, |_| ()), &["unpack"]);
    failure(dlpack::import(&two, producer.vector(), Copying::Never), &["several members"]);
}
