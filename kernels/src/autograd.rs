//! Autograd nodes whose backward is a Rust closure.

use std::{
    any::Any,
    array,
    cell::RefCell,
    ffi::{CString, c_char, c_void},
    mem::ManuallyDrop,
    panic::{AssertUnwindSafe, catch_unwind},
};

use tch::Tensor;
use torch_sys::C_tensor;

/// `Slot` of `shim.cpp`.
#[repr(C)]
struct Slot {
    saved: *mut C_tensor,
    wanted: bool,
    gradient: *mut C_tensor,
}

unsafe extern "C" {
    fn kshot_record(
        inputs: *const *const C_tensor,
        input_count: usize,
        outputs: *const *const C_tensor,
        output_count: usize,
        saves: bool,
        closure: *mut c_void,
        backward: unsafe extern "C" fn(*const c_void, *mut Slot, *const *mut C_tensor) -> *const c_char,
        drop: unsafe extern "C" fn(*mut c_void),
    );
}

/// Tells autograd that the fresh float tensors `outputs` were computed from `inputs`.
///
/// `backward` gets the inputs again, the gradients of the outputs (`None` for zero) and which inputs need a gradient.
/// What it computes with differentiable operations can be differentiated in turn.
pub fn record<const I: usize, const O: usize, F>(inputs: [&Tensor; I], outputs: [&Tensor; O], backward: F)
where
    F: Fn([Tensor; I], [Option<Tensor>; O], [bool; I]) -> [Option<Tensor>; I] + Send + Sync + 'static,
{
    attach(inputs, outputs, true, backward);
}

/// The same for a linear map, whose backward needs no input and so keeps none alive.
pub fn record_linear(input: &Tensor, output: &Tensor, transpose: impl Fn(Tensor) -> Tensor + Send + Sync + 'static) {
    attach([input], [output], false, move |_, [incoming], _| [incoming.map(&transpose)]);
}

/// The same values, through which only positive gradients go back (Springenberg et al. 2015).
pub fn guided(input: &Tensor) -> Tensor {
    let output = input.detach();
    record_linear(input, &output, |incoming| incoming.relu());
    output
}

fn attach<const I: usize, const O: usize, F>(inputs: [&Tensor; I], outputs: [&Tensor; O], saves: bool, backward: F)
where
    F: Fn([Tensor; I], [Option<Tensor>; O], [bool; I]) -> [Option<Tensor>; I] + Send + Sync + 'static,
{
    let (inputs, outputs) = (inputs.map(Tensor::as_ptr), outputs.map(Tensor::as_ptr));
    let closure = Box::into_raw(Box::new(backward)).cast();
    // SAFETY: the arrays hold live tensors, and the two callbacks are those of the closure's own type.
    unsafe { kshot_record(inputs.as_ptr(), I, outputs.as_ptr(), O, saves, closure, call::<I, O, F>, free::<F>) }
}

unsafe extern "C" fn call<const I: usize, const O: usize, F>(
    closure: *const c_void,
    slots: *mut Slot,
    incoming: *const *mut C_tensor,
) -> *const c_char
where
    F: Fn([Tensor; I], [Option<Tensor>; O], [bool; I]) -> [Option<Tensor>; I],
{
    // SAFETY: the node passes back the closure that `record` boxed, with a slot for each of its inputs and a gradient
    // or null for each of its outputs. It made those tensors with `new`, as tch's own are, and gives them up.
    let (backward, slots, saved, incoming) = unsafe {
        let slots = &mut *slots.cast::<[Slot; I]>();
        let saved = array::from_fn(|i| Tensor::from_ptr(slots[i].saved));
        let incoming =
            incoming.cast::<[*mut C_tensor; O]>().read().map(|g| (!g.is_null()).then(|| Tensor::from_ptr(g)));
        (&*closure.cast::<F>(), slots, saved, incoming)
    };
    let wanted = array::from_fn(|i| slots[i].wanted);
    // A panic must not unwind into C++. The node throws instead, and tch reports that to whoever ran the backward pass.
    let gradients = match catch_unwind(AssertUnwindSafe(|| backward(saved, incoming, wanted))) {
        Ok(gradients) => gradients,
        Err(panic) => {
            thread_local! {
                static FAILURE: RefCell<CString> = RefCell::default();
            }
            FAILURE.set(CString::new(panic_message(&*panic)).unwrap_or_default());
            return FAILURE.with_borrow(|failure| failure.as_ptr());
        }
    };
    for (slot, gradient) in slots.iter_mut().zip(gradients) {
        if let Some(gradient) = gradient {
            slot.gradient = ManuallyDrop::new(gradient).as_mut_ptr();
        }
    }
    std::ptr::null()
}

/// What a caught panic says. tch reports libtorch's errors by panicking, and of those it gives just the first line.
pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    let message = message.unwrap_or("no message");
    let of_libtorch =
        message.split_once("Torch(\"").and_then(|(_, rest)| rest.trim_end_matches("\")").split("\\n").next());
    of_libtorch.unwrap_or(message)
}

unsafe extern "C" fn free<F>(closure: *mut c_void) {
    // SAFETY: the shim calls this once, with the box that `record` leaked.
    drop(unsafe { Box::from_raw(closure.cast::<F>()) });
}
