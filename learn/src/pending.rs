//! Results that a device may still be computing.

/// Making one never waits for a GPU, so its work can be recorded as a graph. It can then be read after each replay.
pub struct Pending<T>(Box<dyn Fn() -> T + Send>);

impl<T: 'static> Pending<T> {
    pub(crate) fn new(read: impl Fn() -> T + Send + 'static) -> Self {
        Self(Box::new(read))
    }

    /// Waits for it.
    pub fn read(&self) -> T {
        (self.0)()
    }

    pub fn map<U: 'static>(self, change: impl Fn(T) -> U + Send + 'static) -> Pending<U> {
        Pending::new(move || change(self.read()))
    }
}
