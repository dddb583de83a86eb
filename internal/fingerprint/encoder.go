package fingerprint

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// encoder rewrites one encoding into the canonical one, last field first.
// Its methods name fields by a range [lo, hi) of items.
type encoder struct {
	in        []byte
	out       output
	items     []item // a stack: the fields of each message being written
	scratch   []byte
	groupEnds map[uint32]groupEnd // by where the group's fields start
	opaqueAny bool
	lastAny   *Plan
}

// message writes the merger of the given items' values.
func (e *encoder) message(p *Plan, lo, hi, depth int) error {
	if depth > maxDepth {
		return ErrTooDeep
	}
	base := len(e.items)
	for i := lo; i < hi; i++ {
		if err := e.scan(e.items[i].start, e.items[i].end, depth); err != nil {
			return err
		}
	}
	if p.hasOneof {
		e.dropReplacedOneofs(p, base)
	}
	if p.isEntry {
		e.completeEntry(p, base)
	}
	if fields := e.items[base:]; !slices.IsSortedFunc(fields, wireOrder) {
		slices.SortFunc(fields, wireOrder)
	}
	var packed *Plan
	if p.isAny && !e.opaqueAny {
		packed = e.resolveAny(p, base)
	}

	for hi := len(e.items); hi > base; {
		number, lo := e.items[hi-1].number, hi-1
		for lo > base && e.items[lo-1].number == number {
			lo--
		}
		if err := e.field(p.field(number), packed, lo, hi, depth); err != nil {
			return err
		}
		hi = lo
	}
	e.items = e.items[:base]
	return nil
}

func wireOrder(a, b item) int {
	if a.number != b.number {
		return cmp.Compare(a.number, b.number)
	}
	return cmp.Compare(a.start, b.start)
}

// field writes all the values of one number. packed is the type inside the
// message if that is a known Any.
func (e *encoder) field(f *field, packed *Plan, lo, hi, depth int) error {
	number := e.items[lo].number
	// What the parser would not accept is an unknown field, kept as it came.
	accepted := hi
	for i := hi - 1; i >= lo; i-- {
		if it := e.items[i]; f != nil && f.accepts(it.wire) {
			accepted--
			e.items[accepted] = it
		} else {
			e.verbatim(it)
		}
	}
	lo = accepted
	switch {
	case lo == hi || f.ignored:
		return nil
	case packed != nil && number <= anyValue:
		return e.anyField(packed, hi-1, depth)
	case f.packable():
		return e.numbers(f, lo, hi)
	case !f.repeated && f.message != nil:
		return e.nested(f, lo, hi, depth+1)
	case !f.repeated:
		e.scalar(f, e.items[hi-1])
		return nil
	case f.isMap:
		var err error
		if hi, err = e.sortEntries(f.message, lo, hi, depth); err != nil {
			return err
		}
		depth-- // an entry is no level of its own
	}
	for i := hi - 1; i >= lo; i-- {
		if f.message == nil {
			e.scalar(f, e.items[i])
		} else if err := e.nested(f, i, i+1, depth+1); err != nil {
			return err
		}
	}
	return nil
}

func (e *encoder) nested(f *field, lo, hi, depth int) error {
	number, mark := e.items[lo].number, e.out.size
	if f.wire == protowire.BytesType {
		err := e.message(f.message, lo, hi, depth)
		e.out.delimit(number, mark)
		return err
	}
	e.out.tag(number, protowire.EndGroupType)
	err := e.message(f.message, lo, hi, depth)
	e.out.tag(number, protowire.StartGroupType)
	return err
}

func (e *encoder) scalar(f *field, it item) {
	value := e.value(it)
	if it.wire == protowire.BytesType {
		if len(value) > 0 || !f.implicit {
			e.verbatim(it)
		}
		return
	}
	v, _ := consumeScalar(it.wire, value) // an entry's missing field reads as zero
	if v = f.normalize(v); v != 0 || !f.implicit {
		e.scratch = appendScalar(protowire.AppendTag(e.scratch[:0], it.number, it.wire), it.wire, v)
		e.out.raw(e.scratch)
	}
}

func (e *encoder) verbatim(it item) {
	value := e.value(it)
	if it.wire == protowire.StartGroupType {
		e.out.tag(it.number, protowire.EndGroupType)
	}
	if it.wire == protowire.VarintType {
		v, _ := protowire.ConsumeVarint(value)
		e.out.varint(v)
	} else {
		e.out.raw(value)
	}
	if it.wire == protowire.BytesType {
		e.out.varint(uint64(len(value)))
	}
	e.out.tag(it.number, it.wire)
}

// numbers writes a repeated number as its declaration says, packed or not,
// which is how a server that does not know the field will have received it.
func (e *encoder) numbers(f *field, lo, hi int) error {
	number, list := e.items[lo].number, e.scratch[:0]
	for _, it := range e.items[lo:hi] {
		for rest := e.value(it); len(rest) > 0; {
			v, n := consumeScalar(f.wire, rest)
			if n < 0 {
				return errMalformed
			}
			if !f.packed {
				list = protowire.AppendTag(list, number, f.wire)
			}
			list, rest = appendScalar(list, f.wire, f.normalize(v)), rest[n:]
		}
	}
	e.scratch = list
	mark := e.out.size
	e.out.raw(list)
	if f.packed && len(list) > 0 {
		e.out.delimit(number, mark)
	}
	return nil
}

// dropReplacedOneofs removes values that a later member of their oneof replaces.
func (e *encoder) dropReplacedOneofs(p *Plan, base int) {
	const closed = -1
	var few [8]protowire.Number
	winners := append(few[:0], make([]protowire.Number, p.desc.Oneofs().Len()+1)...)
	kept := len(e.items)
	for i := kept - 1; i >= base; i-- {
		it := e.items[i]
		if f := p.field(it.number); f != nil && f.oneof != 0 && f.accepts(it.wire) {
			if winner := &winners[f.oneof]; *winner == 0 {
				*winner = it.number
			} else if *winner != it.number {
				*winner = closed
				continue
			}
		}
		kept--
		e.items[kept] = it
	}
	e.items = slices.Delete(e.items, base, kept)
}
