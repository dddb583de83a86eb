package answer

import (
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// These stand for answers already stored. They must never change.
var golden = map[string]*Stored{
	"\x0a\x03\x0a\x01x\x12\x01T\x32\x06\x0a\x01h\x12\x011\x3a\x06\x0a\x01t\x12\x012": {
		Response: []byte("\x0a\x01x"), ResponseType: "T",
		Header: Pairs(metadata.Pairs("h", "1")), Trailer: Pairs(metadata.Pairs("t", "2")),
	},
	"\x18\x0d\x22\x01\xff\x2a\x03\x0a\x01u\x42\x01p": {
		Code: 13, Message: []byte("\xff"), Details: []*anypb.Any{{TypeUrl: "u"}}, PrivateTo: []byte("p"),
	},
	"\x48\x01": {Withheld: true},
}

func TestGolden(t *testing.T) {
	for stored, want := range golden {
		if got, err := Decode([]byte(stored), want.Failed()); err != nil || !proto.Equal(got, want) {
			t.Errorf("%q: got %v, %v", stored, got, err)
		}
		if _, err := Decode([]byte(stored), !want.Failed()); err == nil {
			t.Errorf("%q was read under the wrong state", stored)
		}
	}
}

func TestLimitCountsMetadata(t *testing.T) {
	response, rest := wrapperspb.String("x"), &Stored{Header: Pairs(metadata.Pairs("h", "1"))}
	for limit, want := range map[int]bool{4: false, 5: true} {
		if _, fits := AppendResponse(nil, response, rest, limit); fits != want {
			t.Errorf("limit %d: fits = %t", limit, fits)
		}
	}
}

func TestHugeFailureKeepsItsCode(t *testing.T) {
	stored, err := Decode(EncodeFailure(status.New(codes.DataLoss, strings.Repeat("x", 1<<20)), new(Stored)), true)
	if err != nil || status.Code(stored.Err()) != codes.DataLoss || len(stored.GetMessage()) != shortMessage {
		t.Errorf("got code %d and %d bytes, %v", stored.GetCode(), len(stored.GetMessage()), err)
	}
}

func FuzzDecode(f *testing.F) {
	for stored := range golden {
		f.Add([]byte(stored))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		want := new(Stored)
		wantErr := proto.Unmarshal(b, want)
		got, err := Decode(b, want.Failed())
		if (err != nil) != (wantErr != nil) || err == nil && (!proto.Equal(got, want) || (got.Err() != nil) != got.Failed()) {
			t.Fatalf("got %v, %v; protobuf says %v, %v", got, err, want, wantErr)
		}
	})
}
