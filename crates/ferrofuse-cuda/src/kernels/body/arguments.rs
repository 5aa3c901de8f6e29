//! The struct of values that generated code takes in place of writing them into its source.

use ferrofuse_ir::{Param, ParamId};

use crate::plan::{Arg, Place};

/// Where the local parameter that a body stores to lies.
#[derive(Clone, Copy)]
pub enum Local {
    /// At the start of the workspace.
    Workspace,
    /// At `shared_input()`.
    Shared,
}

/// The fields of `Args`. Each method adds one, and gives the expression for it.
pub struct Arguments<'a> {
    pub params: &'a [Param],
    local: Local,
    fields: String,
    values: Vec<Arg>,
}

impl<'a> Arguments<'a> {
    pub fn new(params: &'a [Param], local: Local) -> Self {
        Arguments { params, local, fields: String::new(), values: Vec::new() }
    }

    pub fn add(&mut self, c_type: &str, value: Arg) -> String {
        let name = format!("x{}", self.values.len());
        self.name(&name, c_type, value);
        format!("a.{name}")
    }

    /// Adds a field that handwritten code knows by name.
    pub fn name(&mut self, name: &str, c_type: &str, value: Arg) {
        self.fields += &format!("    alignas(8) {c_type} {name};\n");
        self.values.push(value);
    }

    pub fn int(&mut self, c_type: &str, value: impl TryInto<i64>) -> String {
        self.add(c_type, Arg::int(value))
    }

    /// A pointer to an element of a parameter.
    pub fn pointer(&mut self, param: ParamId, element: i64) -> String {
        let Param { dtype, local, .. } = self.params[param];
        let bytes = element * dtype.size() as i64;
        let place = match (local, self.local) {
            (false, _) => Place::Param(param, bytes),
            (true, Local::Workspace) => Place::Workspace(bytes as usize),
            (true, Local::Shared) => return format!("(shared_input() + {})", self.int("i32", element)),
        };
        self.add(&format!("{dtype}*"), place.into())
    }

    /// The declaration of `Args`, and its value.
    pub fn finish(self) -> (String, Arg) {
        (format!("struct Args {{\n{}}};\n", self.fields), Arg::Struct(self.values))
    }
}
