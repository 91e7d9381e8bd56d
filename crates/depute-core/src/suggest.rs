//! The fix for a misspelt name.

const MOST_LISTED: usize = 20;

/// Says what to write instead of `wrong`: the nearest known name, or else the known names.
///
/// ```
/// let known = ["tools", "delegates"];
/// assert_eq!(depute_core::suggest("tols", known), "did you mean `tools`?");
/// assert_eq!(depute_core::suggest("zzz", known), "the choices are `tools`, `delegates`");
/// ```
pub fn suggest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let wrong = wrong.chars().take(128).collect::<String>().to_lowercase();
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        let is_part =
            wrong.len().min(name.len()) >= 3 && (name.contains(&wrong) || wrong.contains(&name));
        let spelling = strsim::normalized_damerau_levenshtein(&wrong, &name);
        if is_part { spelling.max(0.6) } else { spelling }
    };
    let nearest =
        known.iter().map(|name| (likeness(name), name)).min_by(|a, b| b.0.total_cmp(&a.0));
    match nearest {
        None => "there are none".into(),
        Some((likeness, name)) if likeness >= 0.55 => format!("did you mean `{name}`?"),
        Some(_) => {
            let more = if known.len() > MOST_LISTED { " and more" } else { "" };
            let listed = &known[..known.len().min(MOST_LISTED)];
            format!("the choices are `{}`{more}", listed.join("`, `"))
        }
    }
}
