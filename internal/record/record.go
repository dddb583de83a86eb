// Package record is the stored format: names, states and sealed answers.
//
// Whatever a release has stored must open in every later one, and golden tests
// pin the bytes. A record never holds a key or a caller, and holds a response
// only under a cipher key that derives from them.
package record

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

const (
	// Format 2 is format 1 with Details after the fingerprint. A record without
	// them is written as format 1, which every release reads.
	format1, format2 = 1, 2
	headerSize       = 2 + len(Fingerprint{})
	// MaxDuration bounds every duration, so that sums of them cannot overflow.
	MaxDuration = 10 * 365 * 24 * time.Hour
)

// State is what a record says of its key.
type State byte

// The values are part of the record format.
const (
	// Claimed is running while its lease lasts, and abandoned after.
	Claimed State = 1 + iota
	// Succeeded may hold a sealed response.
	Succeeded
	// Failed holds a sealed status.
	Failed
	// Vacant is a claim given back. It stands in the way of that claim's own
	// late copies, as an empty place could not.
	Vacant
	// Issued is an unspent token.
	Issued
)

// ErrUnreadable means that the bytes are no record that this release knows.
var ErrUnreadable = errors.New("unreadable record")

// Fingerprint identifies a request within one record.
type Fingerprint [16]byte

// Owner identifies one attempt.
type Owner [12]byte

// NewOwner returns a random owner.
func NewOwner() (owner Owner) {
	_, _ = rand.Read(owner[:]) // never fails
	return owner
}

// Record is a decoded record.
type Record struct {
	State       State
	Fingerprint Fingerprint
	// Details is an encoded [Details] message, or nil.
	Details []byte

	// Sealed is the answer of a finished record. It is empty in a marker.
	Sealed []byte

	// The rest belongs to unfinished records.
	Owner Owner
	// Revision changes with each renewal, so that a swap based on an earlier
	// look fails.
	Revision uint32
	// Retention is the time to live that remains when the lease ends.
	Retention time.Duration
	// Fence is a lock's fencing number, and zero for a key.
	Fence int64
}

// Finished reports whether r holds an outcome.
func (r *Record) Finished() bool { return r.State == Succeeded || r.State == Failed }

// Encode returns r's stored form.
func (r *Record) Encode() []byte {
	if r.Finished() {
		return append(r.header(len(r.Sealed)), r.Sealed...)
	}
	b := append(r.header(30), r.Owner[:]...)
	b = binary.BigEndian.AppendUint32(b, r.Revision)
	b = binary.AppendUvarint(b, uint64(r.Retention.Milliseconds()))
	return binary.AppendUvarint(b, uint64(r.Fence))
}

// Marker returns the record of a success whose response is not stored. That of
// one whose response is stored starts with the same bytes.
func Marker(fingerprint Fingerprint) []byte {
	return (&Record{State: Succeeded, Fingerprint: fingerprint}).header(0)
}

func (r *Record) header(room int) []byte {
	b := append(append(make([]byte, 0, headerSize+4+len(r.Details)+room), format1, byte(r.State)), r.Fingerprint[:]...)
	if r.Details != nil {
		b[0] = format2
		b = protowire.AppendBytes(b, r.Details)
	}
	return b
}

// Decode reads a stored record. The result shares b's memory.
func Decode(b []byte) (Record, error) {
	if len(b) < headerSize || b[0] != format1 && b[0] != format2 {
		return Record{}, ErrUnreadable
	}
	r := Record{State: State(b[1]), Fingerprint: Fingerprint(b[2:headerSize])}
	body := b[headerSize:]
	if b[0] == format2 {
		var size int
		if r.Details, size = protowire.ConsumeBytes(body); size < 0 {
			return Record{}, ErrUnreadable
		}
		body = body[size:]
	}
	switch r.State {
	case Succeeded, Failed:
		if r.Sealed = body; len(body) > sealOverhead || len(body) == 0 && r.State == Succeeded {
			return r, nil
		}
	case Claimed, Vacant, Issued:
		if r.decodeUnfinished(body) {
			return r, nil
		}
	}
	return Record{}, ErrUnreadable
}

func (r *Record) decodeUnfinished(b []byte) bool {
	if len(b) < len(r.Owner)+4 {
		return false
	}
	b = b[copy(r.Owner[:], b):]
	r.Revision, b = binary.BigEndian.Uint32(b), b[4:]
	millis, n := binary.Uvarint(b)
	if n <= 0 || millis > uint64(MaxDuration.Milliseconds()) {
		return false
	}
	fence, m := binary.Uvarint(b[n:])
	r.Retention, r.Fence = time.Duration(millis)*time.Millisecond, int64(fence)
	return m > 0 && n+m == len(b) && r.Fence >= 0
}
