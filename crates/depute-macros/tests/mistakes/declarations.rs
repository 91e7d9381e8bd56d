use depute::{tool, tools};

#[tool]
fn undocumented() {}

/// Does.
#[tool(aproval)]
fn misspelt_option() {}

/// Does.
#[tool(name = "two words")]
fn bad_name() {}

/// Does.
#[tool]
fn generic<T>(value: T) {}

/// Does.
#[tool]
fn pattern((a, b): (u8, u8)) {}

/// Does.
#[tool]
fn mutable(text: &mut String) {}

/// Does.
#[tool(schema = r#"{"type": "object", "required": ["a"]}"#)]
fn required(a: u8, b: u8) {}

/// Does.
#[tool(strict, schema = r#"{"type": "object", "properties": {"a": {}, "extra": {}}, "required": ["a"]}"#)]
fn strict(a: u8) {}

/// Does.
#[tool(schema = "{")]
fn broken_json() {}

#[tool]
struct NotAFunction;

struct Shop;

impl Shop {
    /// Does.
    #[tool]
    fn lone_method(&self) {}
}

#[tools]
impl Shop {
    /// Does.
    pub fn exclusive(&mut self) {}
}

#[tools]
mod empty {}

fn main() {}
