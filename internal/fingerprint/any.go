package fingerprint

import (
	"bytes"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

const (
	anyTypeURL = 1
	anyValue   = 2
)

const typeURLPrefix = "type.googleapis.com/"

// resolveAny returns the plan for what an Any holds, or nil if it is unknown.
func (e *encoder) resolveAny(p *Plan, base int) *Plan {
	var url []byte
	for _, it := range e.items[base:] {
		if it.number == anyTypeURL && it.wire == protowire.BytesType {
			url = e.value(it)
		}
	}
	name := url[bytes.LastIndexByte(url, '/')+1:]
	if e.lastAny == nil || string(e.lastAny.desc.FullName()) != string(name) {
		packed, err := protoregistry.GlobalTypes.FindMessageByName(protoreflect.FullName(name))
		if err != nil {
			return nil
		}
		e.lastAny = p.planner.Plan(packed.Descriptor())
	}
	return e.lastAny
}

func (e *encoder) anyField(packed *Plan, i, depth int) error {
	number, mark := e.items[i].number, e.out.size
	if number == anyTypeURL {
		e.scratch = append(append(e.scratch[:0], typeURLPrefix...), packed.desc.FullName()...)
		e.out.raw(e.scratch)
	} else if err := e.message(packed, i, i+1, depth+1); err != nil {
		return err
	}
	if e.out.size > mark {
		e.out.delimit(number, mark)
	}
	return nil
}
