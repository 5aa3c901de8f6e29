//! The conformance suite passes the interpreter, and fails back ends with known faults.

use std::sync::Arc;

use ferrofuse_ir::conformance::{cases, failures};
use ferrofuse_ir::{
    Anchor, Backend, BinaryOp, Binding, Capabilities, Expr, Fence, Interpreter, Kernel, Launch, Memory, Program,
    Result, Scalar, UnaryOp,
};

ferrofuse_ir::conformance_tests!(Interpreter::new);

#[test]
fn a_host_function_reads_and_fills_ranges_of_any_length() -> Result<()> {
    let backend = Interpreter::new();
    let [first, second, result] = [(); 3].map(|()| Binding::from(backend.allocate(Binding::ALIGNMENT).unwrap()));
    backend.write(&first, b"abc")?;
    backend.write(&second, b"defghijkl")?;
    backend.on_host(&[(&first, 3), (&second, 9)], &[(&result, 12)], &mut |inputs, mut results| {
        results[0].copy_from_slice(&inputs.concat());
    })?;
    let mut found = [0; 12];
    backend.read(&result, &backend.fence()?, &mut found)?;
    assert_eq!(&found, b"abcdefghijkl");
    Ok(())
}

/// The interpreter with a fault in its compiler or in its launches.
struct Faulty {
    inner: Interpreter,
    miscompile: fn(&mut Anchor),
    after_launch: fn(&Interpreter, &Launch) -> Result<()>,
}

impl Backend for Faulty {
    fn capabilities(&self) -> &Capabilities {
        self.inner.capabilities()
    }

    fn free_bytes(&self) -> Option<u64> {
        None
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        self.inner.allocate(bytes)
    }

    fn write(&self, to: &Binding, bytes: &[u8]) -> Result<()> {
        self.inner.write(to, bytes)
    }

    fn read(&self, from: &Binding, after: &Fence, into: &mut [u8]) -> Result<()> {
        self.inner.read(from, after, into)
    }

    fn copy(&self, from: &Binding, to: &Binding, bytes: usize) -> Result<()> {
        self.inner.copy(from, to, bytes)
    }

    fn compile(&self, kernels: &[&Kernel]) -> Result<Vec<Program>> {
        let mut changed: Vec<Kernel> = kernels.iter().map(|&kernel| kernel.clone()).collect();
        changed.iter_mut().for_each(|kernel| (self.miscompile)(&mut kernel.anchor));
        self.inner.compile(&changed.iter().collect::<Vec<_>>())
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.inner.launch(launch)?;
        (self.after_launch)(&self.inner, launch)
    }

    fn fence(&self) -> Result<Fence> {
        self.inner.fence()
    }

    fn wait(&self, fence: &Fence) -> Result<()> {
        self.inner.wait(fence)
    }

    fn stream(&self) -> Result<Arc<dyn Backend>> {
        self.inner.stream()
    }
}

fn miscompiling(miscompile: fn(&mut Anchor)) -> Faulty {
    Faulty { inner: Interpreter::new(), miscompile, after_launch: |_, _| Ok(()) }
}

fn report(backend: Faulty, area: cases::Area) -> Vec<String> {
    failures(&backend, &area(backend.capabilities()))
}

#[test]
fn a_wrong_operation_is_reported_for_each_type_with_its_operands() {
    let backend = miscompiling(|anchor| {
        let Anchor::Map(body) = anchor else { return };
        for instr in &mut body.instrs {
            match &mut instr.expr {
                Expr::Unary(op @ UnaryOp::Round, _) => *op = UnaryOp::Floor,
                Expr::Binary(op @ BinaryOp::Xor, ..) => *op = BinaryOp::Or,
                _ => {}
            }
        }
    });
    let failures = report(backend, cases::ops);
    assert_eq!(failures.len(), 13);
    assert!(failures[11].contains("is -1.0 instead of -0.0, p0 = -0.5"), "{}", failures[11]);
}

#[test]
fn a_store_that_never_happens_is_reported() {
    let backend = miscompiling(|anchor| {
        if let Anchor::Map(body) = anchor {
            body.stores.pop();
        }
    });
    let count = cases::maps(backend.capabilities()).len();
    assert_eq!(report(backend, cases::maps).len(), count);
}

#[test]
fn a_slightly_wrong_scale_is_beyond_the_tolerance_of_each_type() {
    let backend = miscompiling(|anchor| {
        if let Anchor::Attention(op) = anchor {
            op.scale = Scalar::from_f64(op.scale.dtype(), op.scale.to_f64() * 1.02);
        }
    });
    let failures = report(backend, cases::attention);
    for dtype in ["F32", "BF16", "F16"] {
        assert!(failures.iter().any(|failure| failure.contains(&format!("dtype: {dtype},"))), "{dtype} passed");
    }
}

#[test]
fn a_write_outside_the_parameters_is_reported() {
    let after_launch =
        |inner: &Interpreter, launch: &Launch| inner.write(&launch.bindings[0].memory.clone().into(), &[0]);
    let failures = report(Faulty { after_launch, ..miscompiling(|_| ()) }, cases::indirect);
    assert!(failures[0].contains("guard 0 was overwritten"), "{}", failures[0]);
}
