//! One GPU, as the host sees it.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use plugbay_api::device::{
    At, Device, DeviceInfo, Extension, HostRange, Pinned, Recorder, StreamDevice,
};
use plugbay_api::{Code, Error, Host, Level, Result};

use crate::kernels::Generated;
use crate::modules::{Builder, Modules};
use crate::native;
use crate::nvidia::Libraries;
use crate::nvidia::blas::Blas;
use crate::nvidia::context::{Context, Event, Memory, Stream};
use crate::nvidia::cudnn::Cudnn;
use crate::nvidia::driver::Card;
use crate::nvidia::graph::Graph;
use crate::settings::Settings;

pub struct Gpu {
    pub ordinal: u32,
    pub context: Arc<Context>,
    pub modules: Modules,
    pub generated: Generated,
    pub blas: Blas,
    /// Looked for at the first convolution, in these folders.
    cudnn: (OnceLock<Option<Cudnn>>, Vec<PathBuf>),
    pub tf32: bool,
    records: bool,
    host: Host,
    /// Whether the user has been told that cuBLASLt declined a product.
    pub warned_of_slow_product: AtomicBool,
    /// The bytes that `memory_limit` still allows.
    allowance: Arc<AtomicU64>,
}

pub struct Allocation {
    address: u64,
    _owned: Option<(Memory, Charge)>,
}

impl Allocation {
    /// Stands for memory that someone else frees, and that `memory_limit` does not count.
    pub fn adopted(address: u64) -> Self {
        Self { address, _owned: None }
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

/// Bytes that go back to an allowance when this is dropped.
struct Charge(Arc<AtomicU64>, u64);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.fetch_add(self.1, Ordering::Relaxed);
    }
}

pub fn address(at: At<'_, Gpu>) -> u64 {
    at.memory.address() + at.offset
}

impl Gpu {
    pub fn cudnn(&self) -> Option<&Cudnn> {
        let open = || {
            let (cudnn, name) = (Cudnn::open(&self.cudnn.1, &self.context), self.ordinal);
            let message = match &cudnn {
                Ok(it) => format!("cuda:{name} uses cuDNN {} at {}", it.version, it.file.display()),
                Err(why) => {
                    format!("cuDNN (libcudnn_graph.so.9) {why}, so convolutions are slower")
                }
            };
            self.host.log(Level::Info, &message);
            cudnn.ok()
        };
        self.cudnn.0.get_or_init(open).as_ref()
    }
}

impl Device for Gpu {
    type Memory = Allocation;

    fn list(host: &Host) -> Result<Vec<DeviceInfo>> {
        let settings = Settings::read(host)?;
        let libraries = Libraries::open(&settings.libraries)?;
        // Without the libraries there is no device. One that they are too old for says so when opened.
        libraries.blas(&libraries.compiler(None)?)?;
        let cards = libraries.driver.cards()?;
        for card in cards.iter().filter(|_| settings.precompile) {
            Builder::new(host, libraries.compiler(Some(card))?, settings.cache.clone())
                .precompile(card.capability)?;
        }
        let describe = |card: Card| {
            let mut info = DeviceInfo::new(card.to_string());
            info.total_memory = card.memory.min(settings.memory_limit);
            info.alignment = 256;
            info
        };
        Ok(cards.into_iter().map(describe).collect())
    }

    fn open(host: &Host, ordinal: u32) -> Result<Self> {
        let settings = Settings::read(host)?;
        let libraries = Libraries::open(&settings.libraries)?;
        let card = libraries.driver.card(ordinal as i32)?;
        if card.capability < 70 {
            return Err(Error::new(
                Code::FailedPrecondition,
                format!("{} is too old: the kernels need compute capability 7.0", card.name),
            ));
        }
        let compiler = libraries.compiler(Some(&card))?;
        let blas = libraries.blas(&compiler)?;
        for (title, version, file) in [
            ("NVRTC", compiler.version.clone(), &compiler.file),
            ("cuBLASLt", blas.version.to_string(), &blas.file),
        ] {
            let message = format!("cuda:{ordinal} uses {title} {version} at {}", file.display());
            host.log(Level::Info, &message);
        }
        let context = Context::retain(libraries.driver, card)?;
        let modules =
            Modules::new(Builder::new(host, compiler, settings.cache), Arc::clone(&context));
        Ok(Self {
            ordinal,
            modules,
            generated: Generated::default(),
            cudnn: (OnceLock::new(), settings.libraries),
            tf32: settings.tf32,
            records: settings.graphs,
            host: host.clone(),
            blas: Blas::new(blas, Arc::clone(&context), settings.tf32),
            context,
            warned_of_slow_product: AtomicBool::new(false),
            allowance: Arc::new(AtomicU64::new(settings.memory_limit)),
        })
    }

    fn allocate(&self, size: u64) -> Result<Allocation> {
        let order = Ordering::Relaxed;
        (self.allowance.fetch_update(order, order, |left| left.checked_sub(size)))
            .map_err(|_| Error::new(Code::ResourceExhausted, "cuda.memory_limit allows no more"))?;
        let charge = Charge(Arc::clone(&self.allowance), size);
        let memory = self.context.allocate(size)?;
        Ok(Allocation { address: memory.address, _owned: Some((memory, charge)) })
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(self.context.free_memory()?.min(self.allowance.load(Ordering::Relaxed)))
    }

    fn extension(&self, name: &str) -> Option<Extension<'_, Self>> {
        match name {
            // SAFETY: the table is the one that the name stands for.
            "cuda.v1" => Some(unsafe { Extension::new(&native::TABLE) }),
            _ => Extension::recorder(name).filter(|_| self.records),
        }
    }

    fn enter(&self) -> Result<()> {
        self.context.push()
    }

    fn leave(&self) {
        self.context.pop();
    }
}

impl StreamDevice for Gpu {
    type Stream = Stream;
    type Event = Event;

    fn stream(&self) -> Result<Stream> {
        self.context.stream()
    }

    fn write(&self, stream: &Stream, target: At<'_, Self>, source: HostRange) -> Result<()> {
        // SAFETY: the host keeps both ranges in bounds, and alive until the copy has finished.
        unsafe { stream.write(address(target), source.as_ptr()) }
    }

    fn read(&self, stream: &Stream, source: At<'_, Self>, target: HostRange) -> Result<()> {
        // SAFETY: as in `write`.
        unsafe { stream.read(address(source), target.as_ptr()) }
    }

    fn copy(
        &self,
        stream: &Stream,
        target: At<'_, Self>,
        peer: &Self,
        source: At<'_, Self>,
        length: u64,
    ) -> Result<()> {
        // SAFETY: as in `write`.
        unsafe { stream.copy(address(target), &peer.context, address(source), length as usize) }
    }

    fn record(&self, stream: &Stream, timed: bool) -> Result<Event> {
        stream.record(timed)
    }

    fn poll(&self, event: &Event) -> Result<bool> {
        event.is_complete()
    }

    fn wait(&self, event: &Event) -> Result<()> {
        event.wait()
    }

    fn stream_wait(&self, stream: &Stream, event: &Event) -> Result<()> {
        stream.wait_for(event)
    }

    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration> {
        end.since(start)
    }

    fn allocate_pinned(&self, size: usize) -> Result<Pinned> {
        // SAFETY: nothing else knows of the memory.
        self.context.allocate_pinned(size).map(|memory| unsafe { Pinned::new(memory) })
    }

    fn free_pinned(&self, memory: Pinned) {
        // SAFETY: the host gives back only what it got above, and is done with it.
        unsafe { self.context.free_pinned(memory.as_ptr()) }
    }
}

impl Recorder for Gpu {
    type Recording = Graph;

    fn begin(&self) -> Result<Stream> {
        if let Some(Some(cudnn)) = self.cudnn.0.get() {
            cudnn.reserve_handle(&self.context.current()?)?;
        }
        self.context.capture()
    }

    fn end(&self, stream: Stream) -> Result<Graph> {
        Graph::new(stream)
    }

    fn replay(&self, stream: &Stream, graph: &Graph) -> Result<()> {
        // SAFETY: the host keeps the memory that was recorded for as long as it replays.
        unsafe { graph.launch(stream) }
    }
}
