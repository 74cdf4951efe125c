//! systemd's syntax, so that it reads back exactly the text that went in.

/// A section, a directive and its value.
pub type Line<'a> = (&'a str, &'a str, String);

pub fn is_noncharacter(character: char) -> bool {
    matches!(u32::from(character), 0xfdd0..=0xfdef) || u32::from(character) & 0xfffe == 0xfffe
}

pub fn command_line(words: &[String]) -> String {
    let quote = |(position, word): (usize, &String)| {
        if !word.is_empty()
            && word.chars().all(|character| character.is_ascii_alphanumeric() || "/-_.=:,".contains(character))
        {
            return word.clone();
        }
        let escape = |character: char| match character {
            '\\' | '"' => format!("\\{character}"),
            '%' => "%%".into(),
            // systemd expands no variable in the program's path.
            '$' if position > 0 => "$$".into(),
            _ if character.is_ascii_control() => format!("\\x{:02x}", u32::from(character)),
            _ if is_noncharacter(character) => {
                character.to_string().bytes().map(|byte| format!("\\x{byte:02x}")).collect()
            }
            _ => character.into(),
        };
        format!("\"{}\"", word.chars().map(escape).collect::<String>())
    };
    words.iter().enumerate().map(quote).collect::<Vec<_>>().join(" ")
}
