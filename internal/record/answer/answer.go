// Package answer converts between a handler's answer and the plaintext that a
// finished record seals. An answer is stored whole or not at all, except that a
// huge failure keeps its code.
package answer

import (
	"fmt"
	"slices"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/wire"
)

const (
	// A failure over maxFailureBytes keeps only its code and the start of its message.
	maxFailureBytes = 64 << 10
	shortMessage    = 1024
)

// responseField is the number of Stored.response.
const responseField = 1

// AppendResponse appends a stored answer made of response and rest, which may be
// nil. It reports false if the response is over limit or cannot be encoded.
func AppendResponse(b []byte, response proto.Message, rest *Stored, limit int) ([]byte, bool) {
	size := proto.Size(response)
	if size+pairBytes(rest.GetHeader())+pairBytes(rest.GetTrailer()) > limit {
		return nil, false
	}
	// The response is encoded straight into its field, so that it is not copied.
	b = protowire.AppendVarint(protowire.AppendTag(slices.Grow(b, size+8), responseField, protowire.BytesType), uint64(size))
	end := len(b) + size
	b, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(b, response)
	if err != nil || len(b) != end {
		return nil, false
	}
	b, err = proto.MarshalOptions{}.MarshalAppend(b, rest)
	return b, err == nil
}

// EncodeFailure returns a stored answer made of st and rest.
func EncodeFailure(st *status.Status, rest *Stored) []byte {
	rest.Code, rest.Message, rest.Details = uint32(st.Code()), []byte(st.Message()), st.Proto().GetDetails()
	if proto.Size(rest) <= maxFailureBytes {
		if whole, err := proto.Marshal(rest); err == nil {
			return whole
		}
	}
	short := &Stored{Code: rest.Code, Message: rest.Message[:min(len(rest.Message), shortMessage)], PrivateTo: rest.PrivateTo}
	b, _ := proto.Marshal(short) // numbers and bytes always encode
	return b
}

// Decode reads a stored answer, which must be a failure if failed and a success if not.
// Its response shares b's memory.
func Decode(b []byte, failed bool) (*Stored, error) {
	stored := new(Stored)
	if field, kind, n := protowire.ConsumeTag(b); field == responseField && kind == protowire.BytesType {
		if response, size := protowire.ConsumeBytes(b[n:]); size > 0 {
			stored.Response, b = response, b[n+size:]
		}
	}
	if len(b) > 0 {
		if err := (proto.UnmarshalOptions{Merge: true}).Unmarshal(b, stored); err != nil {
			return nil, err
		}
	}
	if failed != stored.Failed() {
		return nil, fmt.Errorf("code %d does not fit the record's state", stored.GetCode())
	}
	return stored, nil
}

// Failed reports whether the answer is a status other than OK.
func (s *Stored) Failed() bool { return codes.Code(s.GetCode()) != codes.OK }

// Err returns the stored status.
func (s *Stored) Err() error {
	return status.ErrorProto(&spb.Status{Code: int32(s.GetCode()), Message: string(s.GetMessage()), Details: s.GetDetails()})
}

// Pairs returns the metadata that may be replayed, in its stored form.
func Pairs(md metadata.MD) (pairs []*Pair) {
	for name, values := range md {
		for _, value := range values {
			if wire.Replayable(name) {
				pairs = append(pairs, &Pair{Name: []byte(name), Value: []byte(value)})
			}
		}
	}
	return pairs
}

// Metadata is the inverse of Pairs. It filters too, since an earlier release stored everything.
func Metadata(pairs []*Pair) metadata.MD {
	md := metadata.MD{}
	for _, pair := range pairs {
		if name := string(pair.GetName()); wire.Replayable(name) {
			md.Append(name, string(pair.GetValue()))
		}
	}
	return md
}

func pairBytes(pairs []*Pair) (size int) {
	for _, pair := range pairs {
		size += len(pair.GetName()) + len(pair.GetValue())
	}
	return size
}
