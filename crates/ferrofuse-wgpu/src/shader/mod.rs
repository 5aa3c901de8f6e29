//! Builds one WGSL shader: its arguments, its views of memory, and its functions.
//!
//! A kernel declares `fn run(group: u32, thread: u32)`. Positions and sizes are `u32`s, which wrap, so a negative
//! stride works as its two's complement.

mod body;
mod grids;
mod library;
mod scalar;
mod team;
mod view;

use std::fmt::Display;

use ferrofuse_ir::{ParamId, Scalar};

pub(crate) use self::body::{BodyCode, arithmetic, coordinates, inner_trips};
pub(crate) use self::grids::{grid_bytes, grid_start};
pub(crate) use self::library::link;
pub(crate) use self::scalar::{literal, narrowed, operation, register};
pub(crate) use self::team::Combine;
pub(crate) use self::view::Use;
use self::view::View;
use crate::plan::{BufferRange, Grid, OverLimit, Place, Planner, Step};
use crate::target::Target;

/// The most elements of a view, and the most points of a shader.
pub(crate) const MAX_ELEMENTS: usize = i32::MAX as usize;

/// What the names of the views that several uses may share start with.
const SHARED: &str = "param";

/// A view's place in its shader's list.
#[derive(Clone, Copy)]
pub(crate) struct ViewId(usize);

/// A word that is passed to the shader and stays out of its source.
enum Argument {
    Word(u32),
    /// An element of a view's parameter, passed as a position in the view.
    Offset(ViewId, i64),
}

/// A shader under construction.
pub(crate) struct Shader<'p> {
    pub target: &'p Target,
    planner: &'p Planner<'p>,
    views: Vec<View>,
    arguments: Vec<(String, Argument)>,
    declarations: String,
    reads_grids: bool,
}

impl<'p> Shader<'p> {
    pub fn new(planner: &'p Planner<'p>) -> Shader<'p> {
        Shader {
            target: planner.target,
            planner,
            views: Vec::new(),
            arguments: Vec::new(),
            declarations: String::new(),
            reads_grids: false,
        }
    }

    /// Makes [`grid_bytes`] known as `grids`, an array of words.
    pub fn bind_grids(&mut self) {
        self.reads_grids = true;
    }

    /// Adds declarations.
    pub fn declare(&mut self, code: &str) {
        self.declarations += code;
    }

    fn declare_once(&mut self, code: &str) {
        if !self.declarations.contains(code) {
            self.declare(code);
        }
    }

    /// Declares a function that returns one expression.
    pub fn function(&mut self, signature: &str, result: &str) {
        self.declare(&format!("fn {signature} {{ return {result}; }}\n"));
    }

    /// Declares sizes that belong to the shader's form.
    pub fn constants(&mut self, constants: &[(&str, usize)]) {
        constants.iter().for_each(|(name, value)| self.declare(&format!("const {name} = {value}u;\n")));
    }

    /// Declares a choice that belongs to the shader's form.
    pub fn flag(&mut self, name: &str, value: bool) {
        self.declare(&format!("const {name} = {value};\n"));
    }

    /// Passes sizes as `args.NAME`.
    pub fn sizes(&mut self, sizes: &[(&str, usize)]) {
        self.arguments.extend(sizes.iter().map(|&(name, size)| (name.to_owned(), Argument::Word(size as u32))));
    }

    fn pass(&mut self, argument: Argument) -> String {
        let name = format!("a{}", self.arguments.len());
        self.arguments.push((name.clone(), argument));
        format!("args.{name}")
    }

    /// Passes the low word of a number, and gives the expression for it.
    pub fn word(&mut self, value: i64) -> String {
        self.pass(Argument::Word(value as u32))
    }

    /// Passes an element, and gives the expression for it.
    pub fn scalar(&mut self, value: Scalar) -> String {
        scalar::from_words(value.dtype(), |word| self.word((value.bits() >> (32 * word)) as i64))
    }

    /// Passes an element of a view's parameter, and gives the expression for its position.
    pub fn offset(&mut self, view: ViewId, element: i64) -> String {
        self.pass(Argument::Offset(view, element))
    }

    /// The terms ` + c0 * stride + ..` over the coordinates of a point, for axes given as a size and a stride.
    pub fn terms(&mut self, axes: impl IntoIterator<Item = (usize, i64)>) -> String {
        let term = |(axis, (size, stride))| match (size, stride) {
            (1, _) | (_, 0) => String::new(),
            (_, 1) => format!(" + c{axis}"),
            _ => format!(" + c{axis} * {}", self.word(stride)),
        };
        axes.into_iter().enumerate().map(term).collect()
    }

    /// A new view of the elements in `span`, both ends included.
    pub fn view(&mut self, name: impl Display, param: ParamId, span: (i64, i64), uses: &[Use]) -> ViewId {
        let dtype = self.planner.dtype(param);
        self.views.push(View { name: name.to_string(), param, dtype, span, uses: uses.to_vec() });
        ViewId(self.views.len() - 1)
    }

    /// A view of the elements in `span` that no other use shares, and its name.
    pub fn own_view(&mut self, param: ParamId, span: (i64, i64), used: Use) -> (ViewId, String) {
        let name = format!("own{}", self.views.len());
        (self.view(&name, param, span, &[used]), name)
    }

    /// A view of the elements in `span`, and its name. Uses of a parameter share one unless they lie far apart.
    pub fn shared_view(&mut self, param: ParamId, span: (i64, i64), used: Use) -> (ViewId, String) {
        let reach = self.planner.binding_elements(param);
        let is_near =
            |view: &View| view.param == param && span.0 <= view.span.1 + reach && view.span.0 <= span.1 + reach;
        let near = self.views.iter().position(|view| view.name.starts_with(SHARED) && is_near(view)).map(ViewId);
        let id = near.unwrap_or_else(|| self.view(format!("{SHARED}{}", self.views.len()), param, span, &[]));
        let view = &mut self.views[id.0];
        view.span = (view.span.0.min(span.0), view.span.1.max(span.1));
        view.uses.push(used);
        (id, view.name.clone())
    }

    /// The step that runs `kernel` with these declarations, if it fits the target.
    pub fn finish(self, kernel: &str, grid: Grid) -> Result<Step, OverLimit> {
        let bindings: usize = self.views.iter().map(|view| view.segments(self.target).len()).sum();
        if bindings + usize::from(self.reads_grids) > self.target.buffers
            || self.views.iter().any(|view| view.len() > MAX_ELEMENTS)
        {
            return Err(OverLimit::Bindings);
        }
        if grid.trips > self.target.trips() {
            return Err(OverLimit::Trips);
        }

        let (mut views, mut buffer_ranges) = (String::new(), Vec::new());
        for view in &self.views {
            views += &view.declare(buffer_ranges.len() + 1, self.target);
            let (place, start) = self.planner.place(view.param);
            let buffer_range = |(offset, bytes)| BufferRange { place, offset: start + offset, bytes };
            buffer_ranges.extend(view.segments(self.target).map(buffer_range));
        }
        if self.reads_grids {
            buffer_ranges.push(BufferRange { place: Place::Grids, offset: 0, bytes: grid_bytes().len() });
            views +=
                &format!("@group(0) @binding({}) var<storage, read_write> grids: array<u32>;\n", buffer_ranges.len());
        }
        let word = |(_, argument): &(String, Argument)| match *argument {
            Argument::Word(word) => word,
            Argument::Offset(view, element) => (element - self.views[view.0].origin()) as u32,
        };
        let fields: String = self.arguments.iter().map(|(name, _)| format!(" {name}: u32,")).collect();
        let (threads, hardware) = (grid.threads.to_string(), (!self.target.software).to_string());
        let entry =
            fill(include_str!("entry.wgsl"), &[("fields", &fields), ("threads", &threads), ("hardware", &hardware)]);
        let code = [&entry, &views, &self.declarations, kernel].concat();
        Ok(Step { code, words: self.arguments.iter().map(word).collect(), buffer_ranges, grid })
    }
}

/// A template with each `$name` replaced. No name may be the start of a later one.
pub(crate) fn fill(template: &str, substitutions: &[(&str, &str)]) -> String {
    let mut text = template.to_owned();
    for (name, replacement) in substitutions {
        text = text.replace(&format!("${name}"), replacement);
    }
    text
}
