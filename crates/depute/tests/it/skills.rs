//! Skills.

use depute::Skill;

use crate::support::*;

both_ways! {
    async fn bodies_and_files_load_on_demand_and_never_from_outside(way) {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let secret = write(root, "secret.txt", "TOP SECRET");
        write(root, "skills/README.md", "Not a skill.");
        write(root, "skills/brief.md", "---\nname: brief\ndescription: Keep it short.\n---\nThree sentences.");
        write(root, "skills/refunds/SKILL.md", "---\nname: refunds\ndescription: For refunds.\nlicense: MIT\n---\n\nRead the policy.\n");
        write(root, "skills/refunds/references/policy.md", "Thirty days.");
        write(root, "skills/refunds/.env", "TOP SECRET");
        std::os::unix::fs::symlink(&secret, root.join("skills/refunds/link")).unwrap();

        let outside = ["../../secret.txt", secret.to_str().unwrap(), "link", ".env", "references"];
        let calls = call("load_skill", json!({"name": "brief"}))
            .and("load_skill", json!({"name": "refunds"}))
            .and("load_skill", json!({"name": "refunds", "file": "references/policy.md"}))
            .and("load_skill", json!({"name": "brief", "file": "README.md"}));
        let calls = outside.iter().fold(calls, |turn, file| turn.and("load_skill", json!({"name": "refunds", "file": file})));
        let server = Server::script([calls, say("Done.")]).await;
        let agent = Agent::builder("a", server.model()).skills(Skill::load_all(root.join("skills")).unwrap()).build().unwrap();
        way.done(agent.run("Go")).await;

        let sent = server.sent();
        assert!(sent[0].system().ends_with("- brief: Keep it short.\n- refunds: For refunds.") && !sent[0].raw.contains("Three"));
        let results = sent[1].texts("tool");
        let body = "Read the policy.\n\nFiles that come with this skill:\n- references/policy.md";
        assert_eq!(results[..3], ["Three sentences.", body, "Thirty days."]);
        results[3..].iter().for_each(|result| assert_has(result, &["not one of the skill's files"]));
        assert!(results.len() == 9 && !sent[1].raw.contains("TOP SECRET"));
    }
}

#[test]
fn front_matter_is_read_as_people_type_it() {
    let folder = tempfile::tempdir().unwrap();
    let clean = "---\nname: tips\ndescription: Use when: a ticket like #12 isn't clear.\n---\nBody";
    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms = [
        clean.into(),
        format!("\u{feff}\n{}", clean.replace('\n', " \r\n")).into_bytes(),
        clean.replace(" like", "\n  like").into(),
        clean.replace("description: ", "description: >\n  ").into(),
        clean.replace("Use", "\"Use").replace("clear.", "clear.\"").into(),
        clean.replace("name: tips\n", "").into(),
        utf16,
    ];
    for form in forms {
        let skill = Skill::load(write(folder.path(), "tips.md", form)).unwrap();
        assert_eq!(
            (skill.name(), skill.description()),
            ("tips", "Use when: a ticket like #12 isn't clear.")
        );
    }
}

#[test]
fn a_broken_skill_names_the_file_and_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let cases: [(&[u8], _); 5] = [
        (b"Just text.", "must begin with front matter"),
        (b"---\nname: x\ndescription: y\n", "close its front matter"),
        (b"---\nname: x\n---\n", "no `description`"),
        (b"---\nname: [x\ndescription: y\n---\n", "not valid YAML"),
        (b"---\ndescription: caf\xe9\n---\n", "not UTF-8 text (line 2)"),
    ];
    for (content, cause) in cases {
        assert_has(
            Skill::load(write(folder.path(), "x.md", content)).unwrap_err(),
            &["x.md", cause],
        );
    }
    assert_has(Skill::load(folder.path()).unwrap_err(), &["SKILL.md", "cannot be read"]);
}
