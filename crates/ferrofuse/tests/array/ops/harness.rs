//! Checks an op's values in each type and layout, its derivatives, its batching, and its answer to odd inputs.

use ferrofuse::{Array, DType, Device, Error, ErrorKind, eval, grad, jvp, s, stack, vmap};
use ferrofuse_ir::Kind;

use super::fixture::{Values, section};

pub const FLOATS: &[Kind] = &[Kind::Float];
/// `f32` alone, for an op that goes through `c64`.
pub const SINGLE: &[Kind] = &[];
pub const INTEGERS: &[Kind] = &[Kind::Signed, Kind::Unsigned];
pub const BITS: &[Kind] = &[Kind::Signed, Kind::Unsigned, Kind::Bool];
pub const NUMBERS: &[Kind] = &[Kind::Float, Kind::Signed, Kind::Unsigned];
pub const ALL: &[Kind] = &[Kind::Float, Kind::Signed, Kind::Unsigned, Kind::Bool];

/// The types that an op takes, its meaning as a Python expression, and its call. The names are those of the inputs in
/// `scripts/make_op_fixtures.py`.
macro_rules! case {
    ($kinds:ident, $reference:literal, |$($input:ident),+| $call:expr) => {
        $crate::ops::harness::Case {
            kinds: $crate::ops::harness::$kinds,
            reference: $reference,
            inputs: &[$(stringify!($input)),+],
            call: |inputs| {
                let [$($input),+] = inputs else { unreachable!("a case gets the inputs that it names") };
                $call
            },
        }
    };
}

pub(super) use case;

pub struct Case {
    pub kinds: &'static [Kind],
    pub reference: &'static str,
    pub inputs: &'static [&'static str],
    pub call: fn(&[Array]) -> Array,
}

/// Arrays whose elements, one after the other, must be the expected ones.
struct Claim {
    what: String,
    got: Vec<Array>,
    want: Expected,
    /// The size below which an expected value allows no smaller error.
    floor: f64,
    /// The relative error allowed, where that is not the one of the type.
    tolerance: Option<f64>,
}

enum Expected {
    Reference(&'static Values),
    Arrays(Vec<Array>),
}

/// Checks all cases in one evaluation, so that their kernels compile in parallel, and reports every failure.
pub fn check(cases: &[Case]) {
    let mut claims = Vec::new();
    for (number, case) in cases.iter().enumerate() {
        case.survives_odd_inputs();
        claims.extend(case.types(number).into_iter().filter_map(|dtype| case.value(variant(dtype), dtype)));
        claims.extend(case.value("empty", DType::F32));
        claims.extend(case.special_values());
        claims.extend(case.views());
        claims.extend(case.derivatives());
        claims.extend((0..case.inputs.len().min(2)).map(|shared| case.batched(shared)));
    }
    let built = |claim: &Claim| claim.arrays().try_for_each(Array::check).map_err(|error| error.to_string());
    let arrays: Vec<&Array> = claims.iter().filter(|claim| built(claim).is_ok()).flat_map(Claim::arrays).collect();
    eval(&arrays).unwrap();
    let failure = |claim: &Claim| Some(format!("{}: {}", claim.what, built(claim).and_then(|()| claim.judge()).err()?));
    let failures: Vec<String> = claims.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{} of {} checks failed:\n{}", failures.len(), claims.len(), failures.join("\n"));
}

fn variant(dtype: DType) -> &'static str {
    match Kind::of(dtype) {
        Kind::Bool => "bool",
        Kind::Unsigned => "unsigned",
        Kind::Signed => "signed",
        Kind::Float => "float",
    }
}

fn on_cpu() -> bool {
    Device::current() == Device::cpu()
}

impl Case {
    /// All that the op takes. A GPU compiles each kernel, so there the cases take turns at two besides the main one.
    fn types(&self, number: usize) -> Vec<DType> {
        if self.kinds == SINGLE {
            return vec![DType::F32];
        }
        let taken = |dtype: &DType| self.kinds.contains(&Kind::of(*dtype)) && Device::current().supports(*dtype);
        let mut types: Vec<DType> = DType::ALL.iter().copied().filter(taken).collect();
        if !on_cpu() {
            types.retain(|&dtype| dtype != self.main_type());
            types =
                vec![self.main_type(), types[number % types.len()], types[(number + types.len() / 2) % types.len()]];
        }
        types
    }

    fn main_type(&self) -> DType {
        if self.kinds == SINGLE || self.kinds.contains(&Kind::Float) { DType::F32 } else { DType::I32 }
    }

    /// Each input in a variant, and its type: `dtype` unless it holds indices.
    fn data(&self, variant: &str, dtype: DType) -> impl Iterator<Item = (&'static Values, DType)> {
        self.inputs.iter().map(|name| section(name)).map(move |input| match input.get("indices") {
            Some(indices) => (input.get(variant).unwrap_or(indices), DType::I32),
            None => (&input[variant], dtype),
        })
    }

    fn main_data(&self) -> impl Iterator<Item = (&'static Values, DType)> {
        self.data(variant(self.main_type()), self.main_type())
    }

    fn main_inputs(&self) -> Vec<Array> {
        self.main_data().map(|(values, dtype)| values.array(dtype)).collect()
    }

    fn claim(&self, what: &str, got: &[Array], want: Expected) -> Claim {
        let got = got.iter().map(Array::copy).collect();
        Claim { what: format!("{}, {what}", self.reference), got, want, floor: 1.0, tolerance: None }
    }

    fn value(&self, variant: &str, dtype: DType) -> Option<Claim> {
        let want = section(self.reference).get(variant)?;
        let inputs: Vec<Array> = self.data(variant, dtype).map(|(values, dtype)| values.array(dtype)).collect();
        let got = (self.call)(&inputs);
        let float = if dtype.is_float() { dtype } else { DType::F32 };
        let typed = match want.kind {
            Kind::Bool => got.dtype() == DType::Bool,
            Kind::Float => got.dtype() == float,
            _ => got.dtype().is_integer(),
        };
        let mistyped = Array::failed(Error::new(ErrorKind::DType, format!("the result is {}", got.dtype())));
        let got = if typed || got.check().is_err() { got } else { mistyped };
        Some(self.claim(&format!("{variant} {dtype}"), &[got], Expected::Reference(want)))
    }

    /// Infinities, NaNs and extreme sizes, each to its own precision.
    fn special_values(&self) -> impl Iterator<Item = Claim> {
        let types = [DType::F32, DType::F64].into_iter().filter(|&dtype| dtype == DType::F32 || on_cpu());
        types.filter_map(|dtype| self.value("special", dtype)).map(|claim| Claim { floor: 1e-30, ..claim })
    }

    /// Strided inputs give the reference, and a broadcast one gives what its copy does.
    fn views(&self) -> [Claim; 2] {
        let strided: Vec<Array> = self.main_data().map(|(values, dtype)| values.strided_array(dtype)).collect();
        let want = &section(self.reference)[variant(self.main_type())];
        let (mut broadcast, mut copied) = (self.main_inputs(), self.main_inputs());
        broadcast[0] = broadcast[0].slice(s![-1]).broadcast_to(broadcast[0].shape());
        let (values, dtype) = self.main_data().next().unwrap();
        let row = values.elements.rchunks(values.elements.len() / values.shape[0]).next().unwrap();
        copied[0] = Values { elements: row.repeat(values.shape[0]), ..values.clone() }.array(dtype);
        [
            self.claim("strided", &[(self.call)(&strided)], Expected::Reference(want)),
            self.claim("broadcast", &[(self.call)(&broadcast)], Expected::Arrays(vec![(self.call)(&copied).copy()])),
        ]
    }

    /// First and second derivatives in both modes, against the reference's finite differences.
    fn derivatives(&self) -> Vec<Claim> {
        let (expected, inputs) = (section(self.reference), self.main_inputs());
        if !expected.contains_key("gradient") {
            return Vec::new();
        }
        let places: Vec<usize> = (0..inputs.len()).filter(|&place| inputs[place].dtype().is_float()).collect();
        let wave = |shape: &[usize], phase| Values::wave(shape, phase).array(DType::F32);
        let point: Vec<Array> = places.iter().map(|&place| inputs[place].clone()).collect();
        let direction: Vec<Array> = places.iter().map(|&place| wave(inputs[place].shape(), place)).collect();
        let function = |point: &Vec<Array>| {
            let mut inputs = inputs.clone();
            places.iter().zip(point).for_each(|(&place, array)| inputs[place] = array.clone());
            (self.call)(&inputs)
        };
        let weights = wave(&expected["float"].shape, 9);
        let gradient = grad(|point: &Vec<Array>| (function(point) * &weights).sum(..));
        let slope = |point: &Vec<Array>| {
            gradient(point).iter().zip(&direction).fold(Array::scalar(0.0f32), |sum, (a, b)| sum + (a * b).sum(..))
        };
        let results = [
            ("jvp", vec![jvp(function, &point, &direction).1], "tangent"),
            ("grad", gradient(&point), "gradient"),
            ("jvp of grad", jvp(&gradient, &point, &direction).1, "curvature"),
            ("grad of grad", grad(slope)(&point), "curvature"),
        ];
        let claim = |(what, got, variant): (_, Vec<Array>, _)| Claim {
            tolerance: Some(2e-4),
            ..self.claim(what, &got, Expected::Reference(&expected[variant]))
        };
        results.into_iter().map(claim).collect()
    }

    /// `vmap` over all but the first `shared` inputs, against a loop.
    fn batched(&self, shared: usize) -> Claim {
        let first = self.main_inputs();
        let mapped = || self.main_data().skip(shared);
        let second: Vec<Array> = mapped().map(|(values, dtype)| values.reversed().array(dtype)).collect();
        let both: Vec<Array> =
            mapped().map(|(values, dtype)| values.stacked(&values.reversed()).array(dtype)).collect();
        let function = |mapped: &Vec<Array>| (self.call)(&[&first[..shared], mapped].concat());
        let (got, want) = (vmap(function)(&both), [(self.call)(&first).copy(), function(&second).copy()]);
        assert!(got.check().is_err() || got.shape() == stack(&want, 0).shape(), "{} under vmap", self.reference);
        self.claim(&format!("vmap with {shared} shared"), &[got], Expected::Arrays(want.into()))
    }

    /// An input of any shape gives an array or an error at the caller's line, and a failed one passes through.
    fn survives_odd_inputs(&self) {
        let (huge, large) = (1usize << 59, 1usize << 29);
        let small: [&[usize]; 6] = [&[], &[0], &[1; 16], &[0, 0, 0], &[2, 0], &[1, 1, 1]];
        let vast: [&[usize]; 5] = [&[huge], &[large, large], &[0, large, large], &[large, 1, large], &[2; 16]];
        let inputs = self.main_inputs();
        let count = inputs.len();
        for replaced in (0..count).map(|place| place..place + 1).chain(std::iter::once(0..count)) {
            let call_with = |odd: &dyn Fn(DType) -> Array| {
                let mut inputs = inputs.clone();
                inputs[replaced.clone()].iter_mut().for_each(|input| *input = odd(input.dtype()));
                (self.call)(&inputs)
            };
            for shape in small.into_iter().chain(vast) {
                let result = call_with(&|dtype| Array::ones(shape, dtype));
                match result.check() {
                    Err(error) => assert!(error.location().unwrap().file().contains("tests"), "{error}"),
                    Ok(()) if small.contains(&shape) && on_cpu() => eval(&result).unwrap(),
                    Ok(()) => {}
                }
            }
            let failed = call_with(&|_| Array::failed(Error::new(ErrorKind::Io, "earlier")));
            // A creation op takes only the type of its case's input.
            let passed =
                failed.check().map_or_else(|e| e.message() == "earlier", |()| self.reference.contains("dtype"));
            assert!(passed, "{} does not pass on a failed input", self.reference);
        }
    }
}

impl Claim {
    fn arrays(&self) -> impl Iterator<Item = &Array> {
        let others = if let Expected::Arrays(arrays) = &self.want { &arrays[..] } else { &[] };
        self.got.iter().chain(others)
    }

    fn judge(&self) -> Result<(), String> {
        let read = |arrays: &[Array]| arrays.iter().flat_map(|x| Values::read(x).elements).collect::<Vec<f64>>();
        let (got, dtype) = (read(&self.got), self.got[0].dtype());
        let want: Vec<f64> = match &self.want {
            Expected::Reference(want) if self.tolerance.is_none() && want.shape != self.got[0].shape() => {
                return Err(format!("the shape is {:?}, not {:?}", self.got[0].shape(), want.shape));
            }
            Expected::Reference(want) => want.scalars(dtype).map(|scalar| scalar.to_f64()).collect(),
            Expected::Arrays(arrays) => read(arrays),
        };
        // Half types may be off by one unit in the last place.
        let tolerance = self.tolerance.unwrap_or(match dtype {
            DType::BF16 => 1.0 / 128.0,
            DType::F16 => 1.0 / 1024.0,
            DType::F32 => 1e-5,
            DType::F64 => 1e-12,
            _ => 0.0,
        });
        let close = |got: f64, want: f64| {
            let near = want.is_finite() && (got - want).abs() <= tolerance * want.abs().max(self.floor);
            near || got == want || (got.is_nan() && want.is_nan())
        };
        if got.len() != want.len() {
            return Err(format!("there are {} elements, not {}", got.len(), want.len()));
        }
        let wrong = (0..got.len()).find(|&index| !close(got[index], want[index]));
        wrong.map_or(Ok(()), |index| Err(format!("element {index} is {:?}, not {:?}", got[index], want[index])))
    }
}
