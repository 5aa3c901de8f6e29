//! The conformance suite passes the interpreter, and fails back ends with known faults.

use ferrofuse_ir::Interpreter;

ferrofuse_ir::conformance_tests!(Interpreter::new);
