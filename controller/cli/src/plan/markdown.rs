//! A plan as Markdown, for a pull request. All text from a stack or a node stands in code, so none of it is markup.

use stoker_proto::PlanResponse;
use stoker_proto::plan_response::{Entry, Kind};

use super::{OF_A_PLANNER, word};
use crate::text;

pub fn of_plan(stack: &str, summary: &str, plan: &PlanResponse, unmanaged: Option<String>) -> String {
    let mut blocks = vec![format!("### Plan for {}", code(stack)), code(summary)];
    blocks.extend(plan.warnings.iter().map(|warning| format!("**`deploy` would be refused:** {}", code(warning))));
    blocks.extend(plan.entries.iter().filter(|entry| entry.kind() != Kind::Unchanged).flat_map(of_entry));
    blocks.extend(unmanaged.map(|list| fenced("", &list)));
    blocks.extend(plan.compares_revisions.then(|| OF_A_PLANNER.into()));
    blocks.join("\n\n")
}

fn of_entry(entry: &Entry) -> Vec<String> {
    let nodes: Vec<_> = entry.nodes.iter().map(String::as_str).collect();
    let mut blocks = vec![format!("#### {} on {}", code(&entry.step), code(&text::some_of(&nodes)))];
    if !entry.note.is_empty() {
        blocks.push(format!("**{}:** {}", word(entry.kind()), code(&entry.note)));
    }
    for item in &entry.items {
        blocks.push(format!("- {}", code(&item.summary)));
        blocks.extend((!item.diff.is_empty()).then(|| fenced("diff", &item.diff)));
    }
    blocks
}

/// More backticks than the text has in a row, so that nothing in it ends the code.
fn backticks(text: &str, at_least: usize) -> String {
    let longest = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(at_least.max(longest + 1))
}

fn code(text: &str) -> String {
    let text = text::harmless(text).replace('\n', " ");
    let ticks = backticks(&text, 1);
    let space = if text.contains('`') { " " } else { "" };
    format!("{ticks}{space}{text}{space}{ticks}")
}

fn fenced(language: &str, text: &str) -> String {
    let text = text::harmless(text);
    let fence = backticks(&text, 3);
    format!("{fence}{language}\n{}\n{fence}", text.trim_end_matches('\n'))
}

#[cfg(test)]
mod tests {
    use pulldown_cmark::{Event, Parser, Tag};
    use stoker_proto::plan_response::Item;

    use super::*;

    #[test]
    fn nothing_that_a_stack_or_a_node_says_becomes_markup() {
        let markup = "`` ` <img src=x> [link](http://a.test)\n\n```\n````\n# heading\n@team ``";
        let item = Item { summary: markup.into(), diff: markup.into() };
        let entry = Entry {
            step: markup.into(),
            nodes: vec!["n1".into()],
            kind: Kind::Uncertain.into(),
            note: markup.into(),
            items: vec![item],
        };
        let plan = PlanResponse { entries: vec![entry], warnings: vec![markup.into()], ..PlanResponse::default() };
        let markdown = of_plan("shop", markup, &plan, None);

        let mut in_block = false;
        let mut prose = String::new();
        let mut quoted = 0;
        for event in Parser::new(&markdown) {
            match event {
                Event::Start(Tag::CodeBlock(_)) => in_block = true,
                Event::End(_) => in_block = false,
                Event::Text(text) if !in_block => prose += &text,
                Event::Text(text) | Event::Code(text) => quoted += text.matches("@team").count(),
                Event::Start(Tag::Heading { .. } | Tag::Paragraph | Tag::Strong | Tag::List(_) | Tag::Item) => {}
                other => panic!("{other:?} in {markdown}"),
            }
        }
        assert_eq!(prose, "Plan for  would be refused:  on uncertain: ");
        assert_eq!(quoted, 6);
    }
}
