//! A set of byte strings to find in a text. It takes little more memory than the strings, however long they are.

use std::ops::Range;

use super::SHORTEST_SECRET;

/// How many of a word's first bytes the filter looks at. A shorter word is left out.
const PREFIX: usize = SHORTEST_SECRET;

#[derive(Default)]
pub struct Dictionary {
    /// Sorted, for binary search.
    words: Vec<Box<[u8]>>,
    longest: usize,
    /// A bit is set for the hash of each word's prefix, so that most places in a text need no search.
    filter: Vec<u64>,
}

impl FromIterator<Vec<u8>> for Dictionary {
    fn from_iter<I: IntoIterator<Item = Vec<u8>>>(words: I) -> Self {
        let mut words: Vec<Box<[u8]>> = words.into_iter().filter(|word| word.len() >= PREFIX).map(Box::from).collect();
        words.sort_unstable();
        words.dedup();
        words.shrink_to_fit();
        let mut filter = vec![0; (2 * words.len()).next_power_of_two()];
        for word in &words {
            let (index, bit) = place_in_filter(&word[..PREFIX], filter.len());
            filter[index] |= bit;
        }
        Self { longest: words.iter().map(|word| word.len()).max().unwrap_or(0), words, filter }
    }
}

/// `length` is a power of two.
fn place_in_filter(prefix: &[u8], length: usize) -> (usize, u64) {
    const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
    let packed = prefix.iter().fold(0, |packed, byte| packed << 8 | u64::from(*byte));
    let hash = packed.wrapping_mul(SCATTER);
    ((hash >> 32) as usize & (length - 1), 1 << (hash >> 58))
}

impl Dictionary {
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    #[cfg(test)]
    pub fn bytes_held(&self) -> usize {
        self.words.iter().map(|word| word.len()).sum::<usize>() + size_of_val(&*self.words) + size_of_val(&*self.filter)
    }

    /// The longest word at each place in the text. The ranges may overlap.
    pub fn find_all(&self, text: &[u8]) -> Vec<Range<usize>> {
        if self.is_empty() {
            return Vec::new();
        }
        let candidates = text.windows(PREFIX).enumerate().filter(|(_, prefix)| self.may_start_a_word(prefix));
        candidates.filter_map(|(start, _)| Some(start..start + self.longest_word_at(&text[start..])?)).collect()
    }

    /// The first place from which the rest of the text could become a word, if more bytes followed.
    pub fn first_unfinished(&self, text: &[u8]) -> Option<usize> {
        (text.len().saturating_sub(self.longest)..text.len()).find(|start| {
            let rest = &text[*start..];
            rest.get(..PREFIX).is_none_or(|prefix| self.may_start_a_word(prefix))
                && self.words.get(self.count_up_to(rest)).is_some_and(|next| next.starts_with(rest))
        })
    }

    fn may_start_a_word(&self, prefix: &[u8]) -> bool {
        let (index, bit) = place_in_filter(prefix, self.filter.len());
        self.filter[index] & bit != 0
    }

    /// How many words sort before the text or equal it.
    fn count_up_to(&self, text: &[u8]) -> usize {
        self.words.partition_point(|word| **word <= *text)
    }

    /// The length of the longest word that the text starts with.
    fn longest_word_at(&self, mut text: &[u8]) -> Option<usize> {
        loop {
            let nearest = self.words[..self.count_up_to(text)].last()?;
            if text.starts_with(nearest) {
                return Some(nearest.len());
            }
            // A word that the text starts with sorts before the nearest word, so that starts with it too.
            let shared = nearest.iter().zip(text).take_while(|(a, b)| a == b).count();
            text = &text[..shared];
        }
    }
}
