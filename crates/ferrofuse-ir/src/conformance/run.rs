//! Runs cases on a back end and on the interpreter.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Case;
use super::compare::Outcome;
use crate::interpret::{self, Buffer};
use crate::{Backend, BackendError, Binding, Kernel, Launch, Program, Result, Scalar};

/// The byte around and after each binding: NaN in every float type, so that a stray read shows too.
const GUARD: u8 = 0xFF;

/// Holds a back end against the interpreter on some [`Case`]s or [`Kernel`]s.
///
/// They are compiled together. Each then runs twice, with all its bindings inside one allocation and guard bytes
/// between them. Both runs must give the same bits, leave the guards alone, and be within the
/// [`tolerance`](super::tolerance).
///
/// # Panics
/// With a report of every case that fails.
pub fn check<C: Clone + Into<Case>>(backend: &dyn Backend, cases: &[C]) {
    let cases: Vec<Case> = cases.iter().cloned().map(Into::into).collect();
    let failures = failures(backend, &cases);
    let device = &backend.capabilities().description;
    assert!(
        failures.is_empty(),
        "{} of {} cases fail on {device}\n\n{}",
        failures.len(),
        cases.len(),
        failures.join("\n\n")
    );
}

/// The report of each case that [`check`] would fail on.
pub fn failures(backend: &dyn Backend, cases: &[Case]) -> Vec<String> {
    let kernels: Vec<&Kernel> = cases.iter().map(|case| &case.kernel).collect();
    let programs = caught(|| backend.compile(&kernels));
    let report = |(index, case): (usize, &Case)| {
        let problems = caught(|| {
            case.kernel.verify()?;
            match &programs {
                Ok(programs) => problems(backend, case, &programs[index]),
                Err(_) => problems(backend, case, &backend.compile(&[&case.kernel])?[0]),
            }
        });
        let problems = problems.unwrap_or_else(|error| vec![error.to_string()]);
        (!problems.is_empty())
            .then(|| format!("FAILED {}\n    {}\n{}", case.name, problems.join("\n    "), case.kernel))
    };
    let mut failures: Vec<String> = cases.iter().enumerate().filter_map(report).collect();
    if let (Err(error), true) = (programs, failures.is_empty()) {
        failures.push(format!("FAILED to compile together what compiles alone: {error}"));
    }
    failures
}

/// The elements of each bound parameter after the interpreter has run a case.
pub fn reference(case: &Case) -> Result<Vec<Vec<Scalar>>> {
    case.kernel.verify()?;
    let mut buffers = inputs(case);
    interpret::run(&case.kernel, &mut buffers);
    let elements = buffers.iter().zip(&case.kernel.params);
    Ok(elements.map(|(buffer, param)| (0..param.len).map(|position| buffer.get(position)).collect()).collect())
}

/// Turns a panic into an error, so that the other cases still run.
fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(BackendError::Failed("it panicked".into())))
}

fn inputs(case: &Case) -> Vec<Buffer> {
    let params = case.kernel.bound_params().iter().zip(&case.fills).enumerate();
    params.map(|(id, (param, fill))| fill.buffer(param, (param.len as u64) << 8 | id as u64)).collect()
}

fn problems(backend: &dyn Backend, case: &Case, program: &Program) -> Result<Vec<String>> {
    let before = inputs(case);
    let arena = Arena::new(&before, program.workspace);
    let memory = backend.allocate(arena.image.len())?;
    let bind = |range: &Range<usize>| Binding { memory: memory.clone(), offset: range.start };
    let launch = Launch {
        program: program.clone(),
        bindings: arena.params.iter().map(bind).collect(),
        workspace: (program.workspace > 0).then(|| bind(&arena.workspace)),
    };
    let run = || -> Result<Vec<u8>> {
        let (whole, mut after) = (memory.clone().into(), vec![0; arena.image.len()]);
        backend.write(&whole, &arena.image)?;
        backend.launch(&launch)?;
        backend.read(&whole, &backend.fence()?, &mut after)?;
        Ok(after)
    };
    let (first, second) = (run()?, run()?);

    let mut expected = before.clone();
    interpret::run(&case.kernel, &mut expected);
    let contents = |(range, buffer): (&Range<usize>, &Buffer)| Buffer { bytes: first[range.clone()].into(), ..*buffer };
    let found: Vec<Buffer> = arena.params.iter().zip(&before).map(contents).collect();
    let mut problems =
        Outcome { kernel: &case.kernel, before: &before, expected: &expected, found: &found }.mismatches();
    for (id, range) in arena.params.iter().enumerate() {
        if first[range.clone()] != second[range.clone()] {
            problems.push(format!("p{id} differs between two runs"));
        }
    }
    for (id, guard) in arena.guards.iter().enumerate() {
        if first[guard.clone()].iter().any(|&byte| byte != GUARD) {
            problems.push(format!("guard {id} was overwritten (guard n lies before parameter n)"));
        }
    }
    Ok(problems)
}

/// The contents of one allocation that holds all the memory of a launch.
#[derive(Default)]
struct Arena {
    image: Vec<u8>,
    params: Vec<Range<usize>>,
    workspace: Range<usize>,
    guards: Vec<Range<usize>>,
}

impl Arena {
    fn new(buffers: &[Buffer], workspace: usize) -> Arena {
        let mut arena = Arena::default();
        arena.guard();
        arena.params = buffers.iter().map(|buffer| arena.place(&buffer.bytes)).collect();
        arena.workspace = arena.place(&vec![GUARD; workspace]);
        arena
    }

    fn place(&mut self, bytes: &[u8]) -> Range<usize> {
        let start = self.image.len();
        self.image.extend_from_slice(bytes);
        self.guard();
        start..start + bytes.len()
    }

    /// Pads the image to a whole unit, and adds a guard of one more.
    fn guard(&mut self) {
        let start = self.image.len().next_multiple_of(Binding::ALIGNMENT);
        self.image.resize(start + Binding::ALIGNMENT, GUARD);
        self.guards.push(start..self.image.len());
    }
}
