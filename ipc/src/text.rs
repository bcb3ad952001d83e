//! Wording that the daemon and `quorumctl` share.

/// Sorted ids, with runs shortened: `1-3,7`.
pub fn id_list(ids: &[u32]) -> String {
    let runs = ids.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// `node 3`, or `nodes 1-3,7`.
pub fn nodes(ids: &[u32]) -> String {
    format!("node{} {}", if ids.len() == 1 { "" } else { "s" }, id_list(ids))
}

pub fn sick_disks(ids: &[u32]) -> String {
    let (disk, is) = if ids.len() == 1 { ("disk", "is") } else { ("disks", "are") };
    format!("the state {disk} of {} {is} failing or slow", nodes(ids))
}

pub fn diverged(lost_attrs: usize, revision: u64) -> String {
    format!(
        "this node's record had diverged from the cluster's after revision {revision}, and is replaced; \
         attributes that were written here since, and are lost: {lost_attrs}"
    )
}

/// Others' text as one line that cannot steer a terminal.
pub fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_ids_are_shortened() {
        assert_eq!(id_list(&[1, 2, 3, 5, 7, 8, u32::MAX]), "1-3,5,7,8,4294967295");
    }
}
