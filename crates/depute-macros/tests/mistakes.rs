//! trybuild compiles a crate's dependencies again, so this test is here, where they are fewest.

#[test]
fn mistakes_are_compile_errors_that_name_the_fix() {
    trybuild::TestCases::new().compile_fail("tests/mistakes/*.rs");
}
