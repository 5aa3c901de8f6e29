//! The tests of a back end's queue and memory. Each panics if the back end fails it.

use super::{Builder, Fill};
use crate::{Anchor, Backend, BackendError, Binding, DType, Kernel, Launch, Program};

/// The `u32`s in each buffer: enough that work is still in flight when the next call comes.
const LEN: usize = 1 << 14;
const BYTES: usize = 4 * LEN;

/// `x = 3·x + y` in place. Any change in the order of such steps changes the result.
fn step_kernel() -> Kernel {
    let b = Builder::over(&[LEN], 0);
    let x = b.own(b.input(DType::U32, LEN, Fill::random()));
    let tripled = b.mul(b.load(x.clone()), b.constant(DType::U32, 3.0));
    b.store(x, b.add(tripled, b.read(DType::U32, Fill::random())));
    b.map("step").kernel
}

/// What `times` launches of the step make of `x`.
fn stepped(x: &[u32], y: &[u32], times: usize) -> Vec<u32> {
    x.iter().zip(y).map(|(&x, &y)| (0..times).fold(x, |x, _| x.wrapping_mul(3).wrapping_add(y))).collect()
}

fn pattern(seed: u32) -> Vec<u32> {
    (0..LEN as u32).map(|index| (index + seed).wrapping_mul(2_654_435_761)).collect()
}

/// A queue with the step compiled for it.
struct Queue<'a> {
    backend: &'a dyn Backend,
    program: Program,
}

impl Queue<'_> {
    fn new(backend: &dyn Backend) -> Queue<'_> {
        Queue { backend, program: backend.compile(&[&step_kernel()]).expect("compile").remove(0) }
    }

    fn upload(&self, values: &[u32]) -> Binding {
        let memory = self.backend.allocate(Binding::ALIGNMENT + BYTES).expect("allocate");
        let binding = Binding { memory, offset: Binding::ALIGNMENT };
        self.write(&binding, values);
        binding
    }

    fn write(&self, to: &Binding, values: &[u32]) {
        self.backend.write(to, bytemuck::cast_slice(values)).expect("write");
    }

    fn launch_of(&self, x: &Binding, y: &Binding) -> Launch {
        let bytes = self.program.workspace.next_multiple_of(Binding::ALIGNMENT);
        let workspace = (bytes > 0).then(|| self.backend.allocate(bytes).expect("allocate").into());
        Launch { program: self.program.clone(), bindings: vec![x.clone(), y.clone()], workspace }
    }

    fn step(&self, x: &Binding, y: &Binding, times: usize) {
        (0..times).for_each(|_| self.backend.launch(&self.launch_of(x, y)).expect("launch"));
    }

    #[track_caller]
    fn expect(&self, from: &Binding, expected: &[u32], what: &str) {
        self.expect_bytes(from, bytemuck::cast_slice(expected), what);
    }

    #[track_caller]
    fn expect_bytes(&self, from: &Binding, expected: &[u8], what: &str) {
        let mut found = vec![0; expected.len()];
        self.backend.read(from, &self.backend.fence().expect("fence"), &mut found).expect("read");
        let wrong = found.iter().zip(expected).position(|(found, expected)| found != expected);
        assert_eq!(wrong, None, "the first wrong byte of {what}");
    }

    #[track_caller]
    fn expect_working(&self, after: &str) {
        let x = self.upload(&pattern(1));
        self.step(&x, &self.upload(&pattern(2)), 1);
        self.expect(&x, &stepped(&pattern(1), &pattern(2), 1), after);
    }
}

/// Writes, copies and launches take effect in the order of the calls, and reads may start anywhere.
pub fn queue_order(backend: &dyn Backend) {
    let queue = Queue::new(backend);
    let [x, y, snapshot] = [1, 2, 3].map(|seed| queue.upload(&pattern(seed)));
    queue.step(&x, &y, 3);
    backend.copy(&x, &snapshot, BYTES).expect("copy");
    queue.write(&y, &pattern(4));
    queue.step(&x, &y, 2);
    let halfway = stepped(&pattern(1), &pattern(2), 3);
    queue.expect(&x, &stepped(&halfway, &pattern(4), 2), "launches around a write");
    queue.expect(&snapshot, &halfway, "a copy between launches");

    let bytes: &[u8] = bytemuck::cast_slice(&halfway);
    let inside = |offset| Binding { offset: snapshot.offset + offset, ..snapshot.clone() };
    queue.expect_bytes(&inside(3), &bytes[3..10], "a read at an odd place");
    backend.copy(&snapshot, &inside(1024), 301).expect("copy");
    queue.expect_bytes(&inside(1024), &bytes[..301], "a copy of an odd size inside one allocation");
    backend.write(&inside(2048), &[7, 8, 9]).expect("write");
    queue.expect_bytes(&inside(2048), &[7, 8, 9], "a write of an odd size");
    queue.expect_bytes(&inside(2304), &bytes[2304..], "what lies beyond short writes");
}

/// A recording runs nothing until it is replayed, and each replay sees the memory as it is then.
pub fn queue_replay(backend: &dyn Backend) {
    let queue = Queue::new(backend);
    let [x, y] = [1, 2].map(|seed| queue.upload(&pattern(seed)));
    let recording = backend.record(vec![queue.launch_of(&x, &y), queue.launch_of(&y, &x)]).expect("record");
    queue.expect(&x, &pattern(1), "a recording that was not replayed");
    let mut expected = pattern(1);
    for round in 0..5 {
        queue.write(&y, &pattern(round));
        backend.replay(&recording).expect("replay");
        backend.replay(&recording).expect("replay");
        let first = stepped(&expected, &pattern(round), 1);
        expected = stepped(&first, &stepped(&pattern(round), &first, 1), 1);
    }
    drop((recording, y));
    queue.expect(&x, &expected, "replays between writes");
}

/// Two queues share memory and programs, one can follow the other, and any thread can use them.
pub fn queue_streams(backend: &dyn Backend) {
    let first = Queue::new(backend);
    let stream = backend.stream().expect("stream");
    let second = Queue { backend: &*stream, program: first.program.clone() };
    let [x, y, z] = [1, 2, 3].map(|seed| first.upload(&pattern(seed)));
    first.step(&x, &y, 20);
    stream.wait_for_stream(backend, &backend.fence().expect("fence")).expect("follow");
    second.step(&x, &z, 20);
    backend.wait_for_stream(&*stream, &stream.fence().expect("fence")).expect("follow");
    first.expect(&x, &stepped(&stepped(&pattern(1), &pattern(2), 20), &pattern(3), 20), "work on two queues");

    std::thread::scope(|scope| {
        for queue in [&first, &first, &second] {
            scope.spawn(move || (0..4).for_each(|_| queue.expect_working("work from several threads")));
        }
    });
}

/// An allocation that is too large is an error, after which the device works.
pub fn queue_out_of_memory(backend: &dyn Backend) {
    let bytes = 1 << (usize::BITS - 2).min(50);
    assert_eq!(backend.allocate(bytes).err(), Some(BackendError::OutOfMemory(bytes)));
    Queue::new(backend).expect_working("work after running out of memory");
}

/// Memory and programs that are dropped stay alive for the work that was queued on them.
pub fn queue_dropped_memory(backend: &dyn Backend) {
    let queue = Queue::new(backend);
    let (x, mut expected) = (queue.upload(&pattern(0)), pattern(0));
    for seed in 1..12 {
        Queue::new(backend).step(&x, &queue.upload(&pattern(seed)), 3);
        expected = stepped(&expected, &pattern(seed), 3);
    }
    queue.expect(&x, &expected, "work on dropped memory");
}

/// A kernel or a binding that would leave its memory is an error, after which the device works.
pub fn queue_bad_input(backend: &dyn Backend) {
    let queue = Queue::new(backend);
    let mut beyond = step_kernel();
    if let Anchor::Map(body) = &mut beyond.anchor {
        body.stores[0].to.at.offset = 1;
    }
    assert!(backend.compile(&[&beyond]).is_err(), "a store past its parameter was compiled");

    let [x, y] = [1, 2].map(|seed| queue.upload(&pattern(seed)));
    let late = Binding { offset: y.offset + Binding::ALIGNMENT, ..y.clone() };
    let misaligned = Binding { offset: 4, ..y.clone() };
    for bindings in [vec![x.clone()], vec![x.clone(), late.clone()], vec![x.clone(), misaligned]] {
        assert!(backend.launch(&Launch { bindings, ..queue.launch_of(&x, &y) }).is_err(), "bad bindings were launched");
    }
    assert!(backend.write(&late, &vec![0; BYTES]).is_err(), "a write past its allocation was queued");
    assert!(backend.copy(&x, &late, BYTES).is_err(), "a copy past its allocation was queued");
    let read = backend.read(&late, &backend.fence().expect("fence"), &mut vec![0; BYTES]);
    assert!(read.is_err(), "a read past its allocation was made");
    queue.expect_working("work after bad input");
}
