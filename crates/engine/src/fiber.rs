//! Lets plain, recursive code wait without blocking its thread.
//!
//! The executor calls subqueries from inside expressions and waits for locks from inside joins. Written
//! with `async`, each of those calls would box a future. So a session runs on a stack of its own: [`run`]
//! turns a closure into a future, and [`wait`] switches back to the runtime when what it awaits is not
//! ready. A fiber never leaves its thread, and holds its stack only while it runs.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

/// Address space, not memory: pages are touched on demand. It holds the deepest SQL that we accept.
const STACK_BYTES: usize = 256 << 20;
const IDLE_STACKS_PER_THREAD: usize = 64;

type Switch = Yielder<*const Waker, ()>;

thread_local! {
    /// The innermost running fiber, and the waker of the poll that resumed it.
    static RUNNING: Cell<Option<(*const Switch, *const Waker)>> = const { Cell::new(None) };
    static IDLE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// Runs `work` on a fiber. Dropping the future early unwinds it.
pub async fn run<T>(work: impl FnOnce() -> T) -> T {
    let stack = IDLE_STACKS.with_borrow_mut(Vec::pop).unwrap_or_else(|| {
        DefaultStack::new(STACK_BYTES).expect("out of address space for a session's stack")
    });
    let result = Cell::new(None);
    let body = |switch: &Switch, waker| {
        RUNNING.set(Some((switch, waker)));
        result.set(Some(work()));
    };
    // SAFETY: the coroutine is a local of this future, which cannot outlive what `work` borrows.
    let mut coroutine = unsafe { Coroutine::with_stack_unchecked(stack, body) };
    poll_fn(|context| {
        let _outer = Restore(RUNNING.take());
        match coroutine.resume(context.waker()) {
            CoroutineResult::Yield(()) => Poll::Pending,
            CoroutineResult::Return(()) => Poll::Ready(()),
        }
    })
    .await;
    IDLE_STACKS.with_borrow_mut(|idle| {
        if idle.len() < IDLE_STACKS_PER_THREAD {
            idle.push(coroutine.into_stack());
        }
    });
    result.take().expect("a fiber that returns has a result")
}

/// Awaits `future` from inside [`run`].
pub fn wait<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    loop {
        let (switch, waker) = RUNNING.get().expect("`wait` is called on a fiber");
        // SAFETY: `RUNNING` is set only while its fiber runs, which is inside the poll that lent the
        // waker, and the switch lives on that fiber's stack.
        let (switch, waker) = unsafe { (&*switch, &*waker) };
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(waker)) {
            return output;
        }
        let waker = switch.suspend(());
        RUNNING.set(Some((switch, waker)));
    }
}

/// Hands the thread back to the enclosing fiber, after a panic too.
struct Restore(Option<(*const Switch, *const Waker)>);

impl Drop for Restore {
    fn drop(&mut self) {
        RUNNING.set(self.0);
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use futures::FutureExt;
    use futures::channel::oneshot;
    use futures::executor::block_on;

    use super::*;

    #[test]
    fn fibers_interleave_and_nest() {
        let (ask, asked) = oneshot::channel();
        let (answer, answered) = oneshot::channel();
        let doubler = run(|| {
            let number: i32 = wait(run(|| wait(asked).unwrap()));
            answer.send(number * 2).unwrap();
        });
        let asker = run(|| {
            ask.send(21).unwrap();
            wait(answered).unwrap()
        });
        assert_eq!(block_on(futures::future::join(doubler, asker)), ((), 42));
    }

    #[test]
    fn dropping_a_waiting_fiber_frees_what_it_holds() {
        let held = Rc::new(());
        let waiting = run(|| {
            let _copy = held.clone();
            wait(std::future::pending::<()>());
        });
        assert!(waiting.now_or_never().is_none());
        assert_eq!(Rc::strong_count(&held), 1);
    }
}
