use std::io::{self, Cursor};

use fastrand::Rng;
use stoker_proto::{Chunk, Patch};

use super::*;

fn noise(random: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    random.fill(&mut bytes);
    bytes
}

/// It compresses to about half by itself.
fn text(random: &mut Rng, length: usize) -> Vec<u8> {
    noise(random, length).into_iter().map(|byte| b'a' + byte % 16).collect()
}

fn index_of(bases: &[&[u8]]) -> BlockIndex {
    let mut index = BlockIndex::default();
    bases.iter().for_each(|base| index.add(&signature(*base).unwrap()));
    index
}

/// Gives the number of bytes that a node would fetch.
fn fetched(old: Option<&[u8]>, new: &[u8], segment: usize) -> usize {
    let index = index_of(old.as_slice());
    let read = |range: std::ops::Range<u64>| Ok(old.unwrap()[range.start as usize..range.end as usize].to_vec());
    let mut decoder = Decoder::new(old.map(Cursor::new));
    let mut sent = 0;
    let mut received = Vec::new();
    for (number, content) in new.chunks(segment).enumerate() {
        let expected_start = (number * segment) as u64;
        let base = old.map(|old| Base { size: old.len() as u64, index: &index, expected_start, read: &read });
        for chunk in encode(content.to_vec().into(), base.as_ref()).unwrap() {
            assert!(chunk.data.len() <= CHUNK);
            sent += chunk.data.len();
            received.extend(decoder.decode(chunk).unwrap());
        }
    }
    assert!(received == new);
    sent
}

/// Gives the number of bytes that an operator would send.
fn uploaded(bases: &[&[u8]], new: &[u8]) -> usize {
    let mut sent = 0;
    let mut received = Vec::new();
    let take = |stretch| {
        match stretch {
            Stretch::Known(Location { base, start, length }) => {
                received.extend_from_slice(&bases[base][start as usize..][..length as usize])
            }
            Stretch::New(data) => {
                sent += data.len();
                received.extend(data);
            }
        }
        io::Result::Ok(())
    };
    stretches(new, &index_of(bases), take).unwrap();
    assert!(received == new);
    sent
}

#[test]
fn an_insertion_costs_a_few_blocks_on_the_upload_and_a_few_bytes_to_a_node() {
    let random = &mut Rng::with_seed(1);
    let old = noise(random, 6 << 20);
    let new = [&old[..2_500_000], b"inserted", &old[2_500_000..]].concat();
    assert!(uploaded(&[&noise(random, 1 << 20), &old], &new) < 128 << 10);
    assert!(fetched(Some(&old), &new, 2 << 20) < 1 << 10);
}

#[test]
fn a_file_that_differs_in_every_block_is_compressed_against_its_base() {
    let old = text(&mut Rng::with_seed(2), 1 << 20);
    let mut new = old.clone();
    new.iter_mut().step_by(1000).for_each(|byte| *byte = b'!');
    assert_eq!(uploaded(&[&old], &new), new.len());
    assert!(fetched(Some(&old), &new, SEGMENT) < new.len() / 50);
    assert!((new.len() / 3..new.len() * 2 / 3).contains(&fetched(None, &new, SEGMENT)));
}

#[test]
fn what_does_not_compress_goes_as_it_is() {
    let random = &mut Rng::with_seed(3);
    let [old, new] = [(); 2].map(|()| noise(random, 1 << 20));
    assert_eq!([fetched(None, &new, SEGMENT), fetched(Some(&old), &new, SEGMENT)], [new.len(); 2]);
}

#[test]
fn any_edits_arrive_whole() {
    for seed in 0..40 {
        let random = &mut Rng::with_seed(seed);
        let length = random.usize(..1_500_000) >> random.u8(..3);
        let old = [text(random, length / 2), vec![0; length / 4], noise(random, length / 4)].concat();
        let mut new = old.clone();
        for _ in 0..random.usize(..5) {
            let start = random.usize(..=new.len());
            let end = random.usize(start..=new.len().min(start + 400_000));
            let from = random.usize(..=old.len());
            let length = random.usize(..300_000);
            let put =
                if random.bool() { noise(random, length) } else { old[from..].iter().copied().take(length).collect() };
            new.splice(start..end, put);
        }
        uploaded(&[&old], &new);
        fetched(Some(&old), &new, random.usize(100_000..1_000_000));
    }
}

#[test]
fn a_patch_that_is_too_large_or_lies_outside_its_base_is_refused() {
    let decode =
        |patch| Decoder::new(Some(Cursor::new([0; 10]))).decode(Chunk { patch: Some(patch), ..Chunk::default() });
    assert_eq!(decode(Patch { base_start: 5, base_length: 5, length: 5, frame_length: 0 }).unwrap().len(), 5);
    assert!(decode(Patch { base_start: 6, base_length: 5, length: 5, frame_length: 0 }).is_err());
    assert!(decode(Patch { base_length: u64::MAX, ..Patch::default() }).is_err());
    assert!(decompress(&[], &compress(&[0; 1000]).unwrap().unwrap(), 999).is_err());
}
