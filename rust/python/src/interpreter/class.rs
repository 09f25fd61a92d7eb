//! The link between a Rust type and the Python class whose instances hold it.

use std::sync::OnceLock;

use anyhow::Result;

use super::Object;

/// The Python class whose instances hold a `T`.
///
/// The C++ shim defines the classes, and only `ffi` can call the shim. So `ffi` gives each `Class`
/// the shim's two functions while the module is imported, and the layers below use them from here.
pub struct Class<T>(OnceLock<(Wrap<T>, Unwrap<T>)>);

type Wrap<T> = fn(Box<T>) -> Result<Object, cxx::Exception>;
type Unwrap<T> = fn(&Object) -> *const T;

impl<T> Class<T> {
    #[expect(clippy::new_without_default, reason = "only statics have this type")]
    pub const fn new() -> Class<T> {
        Class(OnceLock::new())
    }

    /// # Safety
    /// `unwrap` returns null, or a pointer to a value that lives as long as its argument.
    pub unsafe fn bind(&self, wrap: Wrap<T>, unwrap: Unwrap<T>) {
        _ = self.0.set((wrap, unwrap));
    }

    /// Makes an instance that holds `value`.
    #[inline]
    pub fn wrap(&self, value: T) -> Result<Object> {
        let (wrap, _) = self.0.get().expect("the class was bound at import");
        Ok(wrap(Box::new(value))?)
    }

    /// The value that `object` holds, or `None` if it is not an initialised instance of the class.
    #[inline]
    pub fn unwrap<'a>(&self, object: &'a Object) -> Option<&'a T> {
        let (_, unwrap) = self.0.get()?;
        // SAFETY: by the contract of `bind`, the pointer is null or valid while `object` lives.
        unsafe { unwrap(object).as_ref() }
    }
}
