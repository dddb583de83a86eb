package fingerprint

import "google.golang.org/protobuf/encoding/protowire"

// item is one field on the wire. Its value, less any length or group tags,
// is in[start:end].
type item struct {
	number     protowire.Number
	wire       protowire.Type
	start, end uint32
}

func (e *encoder) value(it item) []byte { return e.in[it.start:it.end] }

// scan appends the fields of in[start:end] to e.items.
func (e *encoder) scan(start, end uint32, depth int) error {
	for start < end {
		it, next, err := e.next(start, end, depth)
		if err != nil {
			return err
		}
		if it.wire == protowire.EndGroupType {
			return errMalformed
		}
		e.items, start = append(e.items, it), next
	}
	return nil
}

// next reads the field at start and returns where the following one begins.
func (e *encoder) next(start, end uint32, depth int) (it item, next uint32, err error) {
	number, wire, n := protowire.ConsumeTag(e.in[start:end])
	if n < 0 || number > protowire.MaxValidNumber {
		return it, 0, errMalformed
	}
	start += uint32(n)
	it = item{number: number, wire: wire, start: start}
	switch rest := e.in[start:end]; wire {
	case protowire.StartGroupType:
		group, err := e.group(number, start, end, depth+1)
		it.end = group.end
		return it, group.next, err
	case protowire.EndGroupType:
		n = 0
	case protowire.BytesType:
		var value []byte
		value, n = protowire.ConsumeBytes(rest)
		it.start += uint32(n - len(value))
	default:
		_, n = consumeScalar(wire, rest)
	}
	if n < 0 {
		return it, 0, errMalformed
	}
	it.end = start + uint32(n)
	return it, it.end, nil
}

type groupEnd struct{ end, next uint32 }

// group finds a group's end. Remembering it keeps nested groups from being
// read once for each level above them.
func (e *encoder) group(number protowire.Number, start, end uint32, depth int) (groupEnd, error) {
	if found, ok := e.groupEnds[start]; ok {
		return found, nil
	}
	if depth > maxDepth {
		return groupEnd{}, ErrTooDeep
	}
	for at := start; ; {
		it, next, err := e.next(at, end, depth)
		if err != nil {
			return groupEnd{}, err
		}
		if it.wire == protowire.EndGroupType {
			if it.number != number {
				return groupEnd{}, errMalformed
			}
			if e.groupEnds == nil {
				e.groupEnds = map[uint32]groupEnd{}
			}
			e.groupEnds[start] = groupEnd{at, next}
			return groupEnd{at, next}, nil
		}
		at = next
	}
}

// consumeScalar returns a number and its size, which is negative on error.
func consumeScalar(wire protowire.Type, b []byte) (uint64, int) {
	switch wire {
	case protowire.VarintType:
		return protowire.ConsumeVarint(b)
	case protowire.Fixed32Type:
		v, n := protowire.ConsumeFixed32(b)
		return uint64(v), n
	case protowire.Fixed64Type:
		return protowire.ConsumeFixed64(b)
	default:
		return 0, -1
	}
}
