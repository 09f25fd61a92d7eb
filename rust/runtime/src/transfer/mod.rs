//! Copies, conversions and fills as one value, which is checked here and nowhere else. Streams,
//! queues, command buffers and calls all pass it on as it is.

mod borrowed;
mod operand;
mod overlap;

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use hostline_layout::{Conversion, Real};
use smallvec::SmallVec;

use crate::memory::HasViews;
use crate::{Backed, Device, DeviceKind, Layout, Tuple, View, require};
pub(crate) use borrowed::{side, typed};
pub(crate) use operand::check_integer;
pub use operand::{Count, Operand, Selection};

/// The most pairs in one transfer.
pub const MAX_PAIRS: usize = 1 << 20;

/// The sources or the destinations of some pairs.
pub trait Operands: IntoIterator<Item = Operand, IntoIter: ExactSizeIterator> {}
impl<List: IntoIterator<Item = Operand, IntoIter: ExactSizeIterator>> Operands for List {}

/// A checked list of copies or conversions. It keeps its arrays alive, and reads them only when it
/// runs.
#[derive(Clone)]
pub struct Transfer {
    operation: &'static str,
    name: Option<Arc<str>>,
    span: Option<Arc<str>>,
    /// A pair is empty only if it has an index or a count to check.
    pairs: SmallVec<[Pair; 1]>,
}

/// A source and its destination. They have one shape, and one dtype unless the pair converts.
#[derive(Clone)]
pub(crate) struct Pair {
    pub src: Operand,
    pub dst: Operand,
    pub convert: Option<Arc<Convert>>,
}

#[derive(Clone)]
pub(crate) struct Convert {
    pub conversion: Conversion,
    /// The scale and the bias.
    pub factors: [Option<Factor>; 2],
}

/// A scale or a bias.
#[derive(Clone)]
pub enum Factor {
    Number(f64),
    /// An array of any real type, which broadcasts to the pair's shape.
    Array(View),
}

impl Transfer {
    /// A copy between operands of equal shape and type, in any strides and on any devices. If they
    /// overlap, the result is that of copying through a temporary.
    #[inline]
    pub fn copy(src: impl Into<Operand>, dst: impl Into<Operand>) -> Result<Transfer> {
        Transfer::single("copy", src.into(), dst.into(), same_dtype)
    }

    /// Many copies as one piece of work. No pair may write what another reads or writes.
    #[inline]
    pub fn copy_all<List: Operands>(sources: List, destinations: List) -> Result<Transfer> {
        Transfer::new("copy", sources, destinations, same_dtype)
    }

    /// `dst = src * scale + bias`, as [`Conversion::apply`] defines it. `factors` are the scale and
    /// the bias.
    #[inline]
    pub fn convert(src: View, dst: View, factors: [Option<Factor>; 2]) -> Result<Transfer> {
        Transfer::single("convert", src.into(), dst.into(), |src, dst| {
            conversion(src, dst, &factors)
        })
    }

    /// Many conversions with the same factors, as one piece of work.
    pub fn convert_all<List: Operands>(
        sources: List,
        destinations: List,
        factors: [Option<Factor>; 2],
    ) -> Result<Transfer> {
        Transfer::new("convert", sources, destinations, |src, dst| conversion(src, dst, &factors))
    }

    /// Writes `element`, the bytes of one element, all over `dst`.
    pub fn fill(dst: impl Into<Operand>, element: &[u8]) -> Result<Transfer> {
        let dst: Operand = dst.into();
        require!(
            element.len() == dst.dtype().size(),
            Value,
            "fill: the value has {} bytes and an element of {} has {}; pass one element",
            element.len(),
            dst.view,
            dst.dtype().size()
        );
        let value = View::constant(element, &[], dst.dtype())?;
        let src = value.with_layout(0, value.layout().broadcast_to(&dst.shape())?)?;
        Transfer::single("fill", src.into(), dst, |_, _| Ok(None))
    }

    /// A copy of all the bytes of one buffer to the start of another.
    pub fn copy_to_start(src: &View, dst: &View) -> Result<Transfer> {
        require!(
            src.nbytes() <= dst.nbytes(),
            Value,
            "the source has {} bytes and the destination only {}; pass a larger destination, or \
             views",
            src.nbytes(),
            dst.nbytes()
        );
        Transfer::copy(src.clone(), dst.with_layout(0, Layout::dense(&[src.nbytes()], 1)?)?)
    }

    /// Builds the pair in place. For tiny arrays, moving the views about costs more than the copy.
    #[inline(always)]
    fn single(
        operation: &'static str,
        src: Operand,
        dst: Operand,
        convert: impl Fn(&Operand, &Operand) -> Result<Option<Arc<Convert>>>,
    ) -> Result<Transfer> {
        let pair = [Pair { src, dst, convert: None }];
        let mut transfer = Transfer::of(operation, SmallVec::from_buf(pair));
        transfer.check(convert)?;
        Ok(transfer)
    }

    #[inline]
    fn new<List: Operands>(
        operation: &'static str,
        sources: List,
        destinations: List,
        convert: impl Fn(&Operand, &Operand) -> Result<Option<Arc<Convert>>>,
    ) -> Result<Transfer> {
        let (sources, destinations) = (sources.into_iter(), destinations.into_iter());
        let count = sources.len();
        require!(
            count == destinations.len(),
            Value,
            "{operation}: the list of sources has length {count}, and the list of destinations \
             {}; give one of each for every pair",
            destinations.len()
        );
        require!(
            count <= MAX_PAIRS,
            Value,
            "{operation}: the lists have {count} pairs, and the limit is {MAX_PAIRS}; split the \
             lists, or use select"
        );
        let pairs = sources.zip(destinations).map(|(src, dst)| Pair { src, dst, convert: None });
        let mut transfer = Transfer::of(operation, pairs.collect());
        transfer.check(convert).map(|()| transfer)
    }

    #[inline]
    fn of(operation: &'static str, pairs: SmallVec<[Pair; 1]>) -> Transfer {
        Transfer { operation, name: None, span: None, pairs }
    }

    /// Gives each pair its conversion, checks it, and leaves out the empty ones.
    fn check(
        &mut self,
        convert: impl Fn(&Operand, &Operand) -> Result<Option<Arc<Convert>>>,
    ) -> Result<()> {
        let (operation, count) = (self.operation, self.pairs.len());
        for (position, pair) in self.pairs.iter_mut().enumerate() {
            match convert(&pair.src, &pair.dst).and_then(|it| pair.check(operation, it)) {
                Err(error) if count > 1 => return Err(error.context(format!("pair {position}"))),
                result => result?,
            }
        }
        overlap::check(operation, &self.pairs)?;
        if self.pairs.iter().any(Pair::is_empty) { self.drop_empty_pairs() } else { Ok(()) }
    }

    /// An empty pair moves nothing, but its indices and counts must still be in range. If it has
    /// any, it becomes a pair of empty host arrays, for which both devices check them on the host.
    #[cold]
    fn drop_empty_pairs(&mut self) -> Result<()> {
        self.pairs.retain(|pair| !pair.is_empty() || pair.can_fail());
        for pair in self.pairs.iter_mut().filter(|pair| pair.is_empty()) {
            *pair = Pair { src: pair.src.emptied()?, dst: pair.dst.emptied()?, convert: None };
        }
        // A pair whose only control was an index of no elements now has nothing to check.
        self.pairs.retain(|pair| !pair.is_empty() || pair.can_fail());
        Ok(())
    }

    /// Gives the transfer the user's own name, for traces and errors.
    pub fn named(self, name: Option<Arc<str>>) -> Transfer {
        Transfer { name, ..self }
    }

    /// Gives the transfer the path of the [`crate::Span`] in which it is queued.
    pub fn within(self, span: Option<Arc<str>>) -> Transfer {
        Transfer { span, ..self }
    }

    pub fn operation(&self) -> &'static str {
        self.operation
    }

    /// The name that the user gave, or else the operation's.
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(self.operation)
    }

    pub(crate) fn span(&self) -> Option<&Arc<str>> {
        self.span.as_ref()
    }

    /// The first words of its failure's message.
    pub(crate) fn heading(&self) -> String {
        format!("{} failed{}", self.name(), crate::profile::in_span(self.span()))
    }

    pub fn is_empty(&self) -> bool {
        self.pairs.is_empty()
    }

    /// The most bytes that it can write.
    pub fn nbytes(&self) -> usize {
        self.pairs.iter().map(|pair| pair.dst.nbytes()).fold(0, usize::saturating_add)
    }

    /// Every array that it reads or writes.
    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.pairs.iter().flat_map(Pair::views)
    }

    pub fn destinations(&self) -> impl Iterator<Item = &View> {
        self.pairs.iter().map(|pair| &pair.dst.view)
    }

    pub fn is_on_host(&self) -> bool {
        self.all_views(View::is_host)
    }

    /// Whether it reads an index or a count, which may turn out to be out of range.
    pub fn can_fail(&self) -> bool {
        self.pairs.iter().any(Pair::can_fail)
    }

    /// Refuses a GPU's arrays for the CPU device.
    pub fn check_reach(&self, device: &Device) -> Result<()> {
        if self.is_on_host() { Ok(()) } else { check_reach(self.operation, device, self.views()) }
    }

    /// Puts the user's name in an error from running it.
    pub(crate) fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match &self.name {
            Some(name) => error.context(name.clone()),
            None => error,
        }
    }

    /// The transfer with memory behind each of its arrays, as a back end needs it. See
    /// [`View::resolved`].
    #[inline]
    pub(crate) fn resolved(&self) -> Result<Backed<'_, Transfer>> {
        Backed::new(Cow::Borrowed(self))
    }
}

/// What a back end needs to run a transfer.
impl Backed<'_, Transfer> {
    pub(crate) fn pairs(&self) -> &[Pair] {
        &self.pairs
    }
}

impl HasViews for Transfer {
    fn views(&self) -> impl Iterator<Item = &View> {
        Transfer::views(self)
    }

    #[inline]
    fn all_views(&self, test: impl Fn(&View) -> bool) -> bool {
        self.pairs.iter().all(|pair| pair.all_views(&test))
    }

    fn map_views(&self, map: &mut dyn FnMut(&View) -> Result<View>) -> Result<Transfer> {
        let mut mapped = self.clone();
        for pair in &mut mapped.pairs {
            (pair.src, pair.dst) = (pair.src.map_views(map)?, pair.dst.map_views(map)?);
            *pair = pair.clone().map_factors(map)?;
        }
        Ok(mapped)
    }
}

impl Pair {
    /// A plain copy between views that the caller knows to have one shape and dtype.
    pub fn plain(src: &View, dst: &View) -> Pair {
        Pair { src: src.clone().into(), dst: dst.clone().into(), convert: None }
    }

    #[inline]
    fn check(&mut self, operation: &str, convert: Option<Arc<Convert>>) -> Result<()> {
        require!(
            self.src.shape() == self.dst.shape(),
            Value,
            "{operation}: the source has shape {} and the destination {}; reshape or broadcast the \
             source",
            Tuple(&self.src.shape()),
            Tuple(&self.dst.shape())
        );
        self.convert = convert;
        if self.is_selected() && !self.can_fail() {
            (self.src, self.dst) = (self.src.clone().sliced()?, self.dst.clone().sliced()?);
        }
        match self.has_two_views() {
            true => self.src.view.check_transfer(operation)?,
            false => self.inputs().try_for_each(|view| view.check_transfer(operation))?,
        }
        self.dst.view.check_destination(operation)
    }

    fn is_empty(&self) -> bool {
        self.dst.shape().contains(&0)
    }

    pub fn is_selected(&self) -> bool {
        self.src.selection.is_some() || self.dst.selection.is_some()
    }

    pub fn is_plain(&self) -> bool {
        !self.is_selected() && self.convert.is_none()
    }

    /// Whether the source and the destination are its only arrays.
    #[inline]
    fn has_two_views(&self) -> bool {
        let is_array = |factor: &Option<Factor>| matches!(factor, Some(Factor::Array(_)));
        !self.is_selected()
            && !self.convert.as_ref().is_some_and(|it| it.factors.iter().any(is_array))
    }

    pub fn can_fail(&self) -> bool {
        self.controls().next().is_some()
    }

    fn controls(&self) -> impl Iterator<Item = &View> {
        self.src.controls().chain(self.dst.controls())
    }

    fn factors(&self) -> impl Iterator<Item = &View> {
        let factors = self.convert.iter().flat_map(|convert| &convert.factors);
        factors.filter_map(|it| if let Some(Factor::Array(view)) = it { Some(view) } else { None })
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.src.view).chain(self.controls()).chain(self.factors())
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.inputs().chain([&self.dst.view])
    }

    /// As `views().all(test)`, at a fraction of the cost for most pairs.
    #[inline]
    pub fn all_views(&self, test: impl Fn(&View) -> bool) -> bool {
        match self.has_two_views() {
            true => test(&self.src.view) && test(&self.dst.view),
            false => self.views().all(test),
        }
    }

    /// A copy of the pair in which `map` has replaced each index and count.
    pub fn map_controls(&self, map: &mut dyn FnMut(&View) -> Result<View>) -> Result<Pair> {
        let (src, dst) = (self.src.map_controls(map)?, self.dst.map_controls(map)?);
        Ok(Pair { src, dst, convert: self.convert.clone() })
    }

    /// The pair in which `map` has replaced the scale and the bias, where they are arrays.
    pub fn map_factors(mut self, map: &mut dyn FnMut(&View) -> Result<View>) -> Result<Pair> {
        for factor in self.convert.iter_mut().flat_map(|it| &mut Arc::make_mut(it).factors) {
            if let Some(Factor::Array(view)) = factor {
                *view = map(view)?;
            }
        }
        Ok(self)
    }
}

fn same_dtype(src: &Operand, dst: &Operand) -> Result<Option<Arc<Convert>>> {
    require!(
        src.dtype() == dst.dtype(),
        Type,
        "copy: the source has dtype {} and the destination {}; copy does not change dtypes, so \
         use convert instead",
        src.dtype(),
        dst.dtype()
    );
    Ok(None)
}

/// What a pair does to each element. `None` means that a plain copy has the same result.
fn conversion(
    src: &Operand,
    dst: &Operand,
    factors: &[Option<Factor>; 2],
) -> Result<Option<Arc<Convert>>> {
    let conversion = Conversion::new(src.dtype(), dst.dtype())?;
    for (factor, what) in factors.iter().zip(["convert: the scale", "convert: the bias"]) {
        if let Some(Factor::Array(view)) = factor {
            Real::of(view.dtype()).context(what)?;
            view.layout().broadcast_to(&dst.shape()).context(what)?;
        }
    }
    let is_copy = conversion.is_identity() && matches!(factors, [None, None]);
    Ok((!is_copy).then(|| Arc::new(Convert { conversion, factors: factors.clone() })))
}

/// Refuses a GPU's arrays for the CPU device.
#[inline]
pub(crate) fn check_reach<'a>(
    operation: &str,
    device: &Device,
    views: impl IntoIterator<Item = &'a View>,
) -> Result<()> {
    for view in views {
        require!(
            view.is_host() || device.kind() != DeviceKind::Cpu,
            Value,
            "{operation}: the CPU device cannot reach an array on a GPU ({view}); use {} or one \
             of its streams",
            view.device()
        );
    }
    Ok(())
}
