use depute::tool;

struct Opaque;

/// Does.
#[tool(schema = r#"{"type": "object", "required": ["value"]}"#)]
fn takes(_value: Opaque) {}

/// Does.
#[tool]
fn gives() -> Opaque {
    Opaque
}

fn main() {}
