package fingerprint

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

const (
	entryKey   = 1
	entryValue = 2
)

// completeEntry leaves a map entry with a key, a value and nothing else.
func (e *encoder) completeEntry(p *Plan, base int) {
	kept := slices.DeleteFunc(e.items[base:], func(it item) bool {
		return it.number > entryValue || !p.field(it.number).accepts(it.wire)
	})
	e.items = e.items[:base+len(kept)]
	for number := protowire.Number(entryKey); number <= entryValue; number++ {
		if !slices.ContainsFunc(kept, func(it item) bool { return it.number == number }) {
			e.items = append(e.items, item{number: number, wire: p.field(number).wire})
		}
	}
}

// sortEntries orders a map by key, keeps the last entry of each key, and
// returns the range's new end. Integers sort by their encoded value.
func (e *encoder) sortEntries(entry *Plan, lo, hi, depth int) (int, error) {
	if hi-lo == 1 {
		return hi, nil
	}
	type keyed struct {
		item
		rank uint64 // the key, or the first bytes of a string key
		text item
	}
	key, entries := entry.field(entryKey), make([]keyed, hi-lo)
	for i := range entries {
		k, base := &entries[i], len(e.items)
		k.item = e.items[lo+i]
		if err := e.scan(k.start, k.end, depth); err != nil {
			return 0, err
		}
		for _, it := range e.items[base:] {
			if it.number != entryKey || it.wire != key.wire {
				continue
			}
			if it.wire == protowire.BytesType {
				var head [8]byte
				copy(head[:], e.value(it))
				k.rank, k.text = binary.BigEndian.Uint64(head[:]), it
			} else {
				v, _ := consumeScalar(it.wire, e.value(it))
				k.rank = key.normalize(v)
			}
		}
		e.items = e.items[:base]
	}
	byKey := func(a, b *keyed) int {
		if a.rank != b.rank {
			return cmp.Compare(a.rank, b.rank)
		}
		return bytes.Compare(e.value(a.text), e.value(b.text))
	}
	slices.SortFunc(entries, func(a, b keyed) int {
		if order := byKey(&a, &b); order != 0 {
			return order
		}
		return cmp.Compare(a.start, b.start)
	})
	for i := range entries {
		if i == len(entries)-1 || byKey(&entries[i], &entries[i+1]) != 0 {
			e.items[lo] = entries[i].item
			lo++
		}
	}
	return lo, nil
}
