package record

import (
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// The numbers of the fields that NewDetails writes itself.
const methodField, startField, serverField, traceField = 1, 2, 3, 4

// NewDetails returns encoded details: those that every claim has, and then rest,
// which may be nil. Building a message for them would cost a twentieth of a call.
func NewDetails(method string, start time.Time, server, traceID []byte, rest *Details) []byte {
	b := make([]byte, 0, 16+len(method)+len(server)+len(traceID))
	b = protowire.AppendString(protowire.AppendTag(b, methodField, protowire.BytesType), method)
	b = protowire.AppendVarint(protowire.AppendTag(b, startField, protowire.VarintType), uint64(start.UnixMilli()))
	b = protowire.AppendBytes(protowire.AppendTag(b, serverField, protowire.BytesType), server)
	if len(traceID) > 0 {
		b = protowire.AppendBytes(protowire.AppendTag(b, traceField, protowire.BytesType), traceID)
	}
	if rest != nil {
		b = append(b, rest.Encode()...)
	}
	return b
}

// ReadDetails decodes r's details, which are empty in format 1.
func (r *Record) ReadDetails() (*Details, error) {
	details := new(Details)
	return details, proto.Unmarshal(r.Details, details)
}

// Encode returns the value of Record.Details.
func (d *Details) Encode() []byte {
	b, _ := proto.Marshal(d) // numbers and bytes always encode
	return b
}

// LastStep returns nil if no step has begun.
func (j *Journal) LastStep() *Step {
	if steps := j.GetSteps(); len(steps) > 0 {
		return steps[len(steps)-1]
	}
	return nil
}

// OnceInDoubt reports whether s may have taken effect, and so must not run again.
func (s *Step) OnceInDoubt() bool { return s.GetOnce() && s.GetState() == Step_STATE_IN_DOUBT }
