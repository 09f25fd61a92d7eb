//! Pairs as the planners take them: addresses and borrowed layouts.

use std::ptr;

use hostline_layout as layout;

use super::{Count, Factor, Operand, Pair};
use crate::View;

fn array(view: &View) -> layout::Array<'_> {
    layout::Array {
        address: ptr::with_exposed_provenance_mut(view.address()),
        layout: view.layout(),
    }
}

pub(crate) fn typed(view: &View) -> layout::Typed<'_> {
    layout::Typed { array: array(view), dtype: view.dtype() }
}

pub(crate) fn side(operand: &Operand) -> layout::Side<'_> {
    let selection = operand.selection.as_ref().map(|selection| layout::Selection {
        axis: selection.axis,
        limit: selection.limit,
        index: selection.index.as_ref().map(typed),
        count: selection.count.as_ref().map(|count| match count {
            Count::Fixed(_) => layout::Count::Fixed(selection.limit),
            Count::Read(count) => layout::Count::Read(typed(count)),
        }),
    });
    layout::Side { array: array(&operand.view), selection }
}

impl Pair {
    #[inline]
    pub fn borrowed(&self) -> layout::Pair<'_> {
        let convert = self.convert.as_ref().map(|convert| {
            let [scale, bias] = convert.factors.each_ref().map(|factor| match factor.as_ref()? {
                Factor::Number(value) => Some(layout::Factor::Number(*value)),
                Factor::Array(view) => Some(layout::Factor::Array(typed(view))),
            });
            layout::Convert { conversion: convert.conversion, scale, bias }
        });
        layout::Pair { src: side(&self.src), dst: side(&self.dst), convert }
    }
}
