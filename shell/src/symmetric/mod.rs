//! The symmetric heap: the memory under OpenSHMEM and other PGAS runtimes.
#![allow(unsafe_code, reason = "copies between heaps")]

mod collective;
mod memory;
mod neighbours;
mod node;
mod setup;
mod team;

pub use node::NodeExchange;

use std::hash::{BuildHasher, RandomState};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard};

use pindown_core::symmetric::{self, Translation};
use pindown_hal::{Process, error, locked, with_ample_stack};

use crate::diagnostics::Fallbacks;
use crate::{
    Context, Error, Exchange, Keys, PageSize, Remote, Settings, Span, SymmetricBackend, Target,
};
use collective::{Call, Collective, LocalHeap};
use memory::Memory;
use neighbours::Neighbours;
use setup::{Described, Peers};
use team::Team;

/// A name that no other process has, in any container.
fn unique_name() -> String {
    // A forked child has its parent's random keys.
    format!(
        "{}heap-{:016x}",
        crate::shared::backend::OWN_PREFIX,
        RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
    )
}

/// A heap of one size in every process (PE) of a job, where the same calls give the same offsets.
///
/// So a local pointer names the matching object in every PE. The calls that say so are collective:
/// every PE makes them in the same order with the same arguments, and each includes a barrier.
/// Blocks are multiples of 64 bytes. Once the exchange has failed, every collective call does.
///
/// ```
/// use pindown::{NodeExchange, Settings, SymmetricHeap};
///
/// let mut settings = Settings::load()?;
/// settings.symmetric_size = 1 << 20;
/// let heap = SymmetricHeap::open(NodeExchange::from_launcher(&settings)?, &settings)?;
/// let inbox = heap.allocate(5)?.as_ptr();
/// // SAFETY: only this PE writes its neighbour's inbox, which is not read before the barrier.
/// unsafe { heap.put(inbox, b"hello".as_ptr(), 5, (heap.rank() + 1) % heap.size())? };
/// heap.barrier()?;
/// # Ok::<(), pindown::Error>(())
/// ```
#[derive(Debug)]
pub struct SymmetricHeap {
    span: Span,
    peers: Peers,
    rank: usize,
    collective: Mutex<Collective>,
    neighbours: Neighbours,
    memory: Memory,
    fallbacks: Fallbacks,
    process: &'static Process,
}

impl SymmetricHeap {
    /// Sets the heap up. Collective: if one PE fails at any step, all fail with its reason.
    pub fn open(
        exchange: impl Exchange<Error = Error> + Send + 'static,
        settings: &Settings,
    ) -> Result<Self, Error> {
        #[cfg_attr(
            not(feature = "pmix"),
            expect(unused_mut, reason = "only PMIx is told of the log")
        )]
        let mut exchange = Box::new(exchange);
        #[cfg(feature = "pmix")]
        if let Some(pmix) = (&mut *exchange as &mut dyn std::any::Any).downcast_mut::<crate::Pmix>()
        {
            let log = settings.fallbacks().log;
            pmix.report_waits(move |waited| node::report_wait(&log, "other PEs", waited));
        }
        let team = Team::new(exchange)?;
        with_ample_stack(|| Self::set_up(team, settings))
    }

    fn set_up(mut team: Team, settings: &Settings) -> Result<Self, Error> {
        let fallbacks = settings.fallbacks();
        let (len, strategy) = setup::terms(&mut team, settings, &fallbacks)?;
        let place = setup::place(&mut team, len, settings)?;
        let memory = Memory::make(place, len, settings, &fallbacks);
        let Described { peers, neighbours, base_bits: (in_any, in_all) } =
            setup::describe(&mut team, memory.as_ref().map_err(Error::clone), len)?;
        let (memory, rank) = (memory?, team.rank);
        let span = Span::new(memory.span().start(), len).unwrap_or(memory.span());

        let neighbours = Neighbours::new((rank, team.size, span), neighbours, settings, &fallbacks);
        let finished = neighbours.and_then(|neighbours| {
            let align = 1 << (in_any | 1 << 30).trailing_zeros();
            Ok((neighbours, LocalHeap::new(span, align, strategy)?, Process::current()?))
        });
        let (neighbours, local, process) = team.agree(finished)?;
        // With no name left, a crash leaks nothing.
        team.agree(memory.segment().map_or(Ok(()), |segment| segment.remove()))?;
        if in_any != in_all {
            fallbacks.report(error!(
                Unavailable,
                "the heaps have different addresses, since start_address differs between the PEs"
            ));
        }
        let collective =
            Mutex::new(Collective::new(local, team, span.start(), settings.check_collectives));
        Ok(Self { span, peers, rank, collective, neighbours, memory, fallbacks, process })
    }

    /// Takes the place of `open` in a PE that has failed already, so that the others fail with
    /// its `reason` and do not wait. Returns the reason.
    pub fn refuse(exchange: impl Exchange<Error = Error> + Send + 'static, reason: Error) -> Error {
        let _ = Team::new(Box::new(exchange))
            .and_then(|mut team| team.agree::<()>(Err(reason.clone())));
        reason
    }

    /// Registers the heap and the program's global variables with every rail of the runtime's own `context`, and exchanges the keys.
    /// Translations give those from now on. Collective.
    ///
    /// The keys allow reads and writes. They allow atomics too, unless a fallback says why not.
    pub fn register(&mut self, context: &Context) -> Result<(), Error> {
        self.register_or_refuse(Ok(context))
    }

    pub(crate) fn register_or_refuse(
        &mut self,
        context: Result<&Context, Error>,
    ) -> Result<(), Error> {
        with_ample_stack(|| self.register_together(context))
    }

    fn register_together(&mut self, context: Result<&Context, Error>) -> Result<(), Error> {
        self.collective()?.synchronise(Call::Register, 0, 0, 0)?;
        let (memory, team) = (&mut self.memory, &mut locked(&self.collective).team);
        let (count, current) = (memory.registrations.len(), memory.current);
        let registered = context.and_then(|context| memory.register(context, &self.fallbacks));
        let described = setup::describe(team, registered.map(|()| &*memory), self.span.len());
        self.peers = described.map(|it| it.peers).inspect_err(|_| {
            memory.registrations.truncate(count);
            memory.current = current;
        })?;
        Ok(())
    }

    #[inline]
    fn require_own(&self) -> Result<(), Error> {
        self.process.require_own("symmetric heap", "a child is no PE")
    }

    #[inline]
    fn collective(&self) -> Result<MutexGuard<'_, Collective>, Error> {
        self.require_own().map(|()| locked(&self.collective))
    }

    /// How to reach a range of global variables, if that is where `address` is.
    #[inline(never)]
    fn translate_data(
        &self,
        address: usize,
        len: usize,
        pe: usize,
    ) -> Option<Result<Remote<'_>, Error>> {
        let data = self
            .memory
            .data
            .filter(|it| (it.start()..it.end()).contains(&address) && pe < self.size())?;
        Some(match Translation::new(data, &self.peers.data).remote(address, len, pe) {
            Err(symmetric::Error::NoKey(_) | symmetric::Error::NoSuchPe(_)) => Err(error!(
                Unavailable,
                "the global variables of PE {pe} are not registered",
                "register the heap, run one program in every PE, and see that PE's fallbacks"
            )),
            remote => remote.map_err(Error::from),
        })
    }

    /// A block of at least `size` bytes, aligned to 64. Collective.
    #[doc(alias = "shmem_malloc")]
    #[inline]
    pub fn allocate(&self, size: usize) -> Result<NonNull<u8>, Error> {
        self.allocate_aligned(size, 1)
    }

    /// A block of at least `size` bytes, aligned to `align`, a power of two. Collective.
    #[doc(alias = "shmem_align")]
    #[inline]
    pub fn allocate_aligned(&self, size: usize, align: usize) -> Result<NonNull<u8>, Error> {
        self.collective()?.allocate(size, align)
    }

    /// Frees a block once every PE has finished with it. Null is accepted. Collective.
    #[doc(alias = "shmem_free")]
    #[inline]
    pub fn free(&self, block: *mut u8) -> Result<(), Error> {
        self.collective()?.free(block.addr())
    }

    /// Changes a block's size, in place if it can. A failure leaves the block as it was, and null
    /// allocates. Collective.
    ///
    /// # Safety
    /// No PE uses the block meanwhile.
    #[doc(alias = "shmem_realloc")]
    pub unsafe fn reallocate(
        &self,
        block: *mut u8,
        size: usize,
        align: usize,
    ) -> Result<NonNull<u8>, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.collective()?.reallocate(block, size, align) }
    }

    /// Returns once every PE has called it. Then each sees what the others have `put`.
    pub fn barrier(&self) -> Result<(), Error> {
        self.collective()?.synchronise(Call::Barrier, 0, 0, 0)
    }

    /// Where PE `pe` has the `len` bytes that are at `address` here. It takes constant time.
    ///
    /// The first translation for a PE on this node may map its heap. The program's global and static variables are
    /// symmetric too, once the heap is registered. Another PE's are never mapped here.
    #[doc(alias = "shmem_ptr")]
    #[inline]
    pub fn translate(
        &self,
        address: *const u8,
        len: usize,
        pe: usize,
    ) -> Result<Target<'_>, Error> {
        self.require_own()?;
        let offset = address.addr().wrapping_sub(self.span.start());
        if self.span.len().checked_sub(offset).is_some_and(|room| len <= room)
            && let Some(start) = self.neighbours.start_of(pe, &self.fallbacks)
        {
            return Ok(Target::Local(ptr::with_exposed_provenance_mut(start + offset)));
        }
        let is_data =
            |data: Span| Span::new(address.addr(), len.max(1)).is_some_and(|it| data.covers(it));
        if pe == self.rank && self.memory.data.is_some_and(is_data) {
            return Ok(Target::Local(address.cast_mut()));
        }
        self.translate_remote(address, len, pe).map(Target::Remote)
    }

    /// How to reach a range of PE `pe` through the network, even if that PE is attached.
    ///
    /// Atomics need this, where the card's are not coherent with the processor's.
    #[inline]
    pub fn translate_remote(
        &self,
        address: *const u8,
        len: usize,
        pe: usize,
    ) -> Result<Remote<'_>, Error> {
        self.require_own()?;
        let remote = Translation::new(self.span, &self.peers.heaps).remote(address.addr(), len, pe);
        remote.or_else(|error| {
            self.translate_data(address.addr(), len, pe).unwrap_or(Err(error.into()))
        })
    }

    #[inline]
    fn attached_at(&self, address: *const u8, len: usize, pe: usize) -> Result<*mut u8, Error> {
        match self.translate(address, len, pe)? {
            Target::Local(address) => Ok(address),
            Target::Remote(_) => Err(error!(
                Unavailable,
                "that memory of PE {pe} is not attached", "translate the address, and use RDMA"
            )),
        }
    }

    /// Copies `len` bytes from `source` to PE `pe`'s object at `symmetric`. That PE has to be attached.
    ///
    /// # Safety
    /// `source` can be read, and nothing else uses the destination or writes the source meanwhile.
    #[inline]
    pub unsafe fn put(
        &self,
        symmetric: *mut u8,
        source: *const u8,
        len: usize,
        pe: usize,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise, and the translation is inside a mapping.
        self.attached_at(symmetric, len, pe)
            .map(|destination| unsafe { ptr::copy(source, destination, len) })
    }

    /// Copies `len` bytes from PE `pe`'s object at `symmetric` to `destination`.
    ///
    /// # Safety
    /// `destination` can be written, and nothing else uses it or writes the source meanwhile.
    #[inline]
    pub unsafe fn get(
        &self,
        destination: *mut u8,
        symmetric: *const u8,
        len: usize,
        pe: usize,
    ) -> Result<(), Error> {
        // SAFETY: as in `put`.
        self.attached_at(symmetric, len, pe)
            .map(|source| unsafe { ptr::copy(source, destination, len) })
    }

    /// This PE's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many PEs there are.
    pub fn size(&self) -> usize {
        self.peers.heaps.len()
    }

    /// The addresses of this PE's heap.
    pub fn span(&self) -> Span {
        self.span
    }

    /// The back end that this PE has.
    pub fn backend(&self) -> SymmetricBackend {
        self.memory.backend
    }

    /// The size of the pages that it really has.
    pub fn page_size(&self) -> PageSize {
        self.memory.page_size()
    }

    /// The verbs back end's context, in whose protection domain the runtime makes its queue pairs.
    pub fn context(&self) -> Option<&Context> {
        self.memory.context.as_ref()
    }

    /// This PE's own keys for all of its heap, one for each rail. A heap that takes several regions has none
    /// such: pin a block, which hits.
    pub fn keys(&self) -> &[Keys] {
        self.memory.keys()
    }

    #[inline]
    pub(crate) fn is_registered(&self) -> bool {
        self.memory.registered().is_some()
    }

    /// Each thing that was tried and could not be had, with the reason. They are logged too.
    pub fn fallbacks(&self) -> Vec<String> {
        self.fallbacks.messages()
    }
}
