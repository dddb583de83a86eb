package record

import (
	"bytes"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/store"
)

// The golden values stand for records already stored. They must never change.
const (
	goldenDetailBytes = "0a042f612f62 10e807 1a03682f31 2202abcd 280e 3207 0a016e 12023432 3801" +
		"4216 0a0105 120106 1a0e 0a0173 1001 1801 2009 2a0107 3001"
	goldenClaim2   = "0201" + goldenPrint + "37" + goldenDetailBytes + goldenOwner + "00000007 e807 00"
	goldenFailure2 = "0203" + goldenPrint + "37" + goldenDetailBytes + "7daeade880922c27eb02ff0ce871523c91ac2b08655561323a0358f229326ebe69f92af45392"
	// goldenFromLater has a method, and the field 99.
	goldenFromLater = "0201" + goldenPrint + "09 0a042f612f62 980601" + goldenOwner + "00000007 e807 00"
)

var goldenDetails = &Details{
	Method: []byte("/a/b"), StartTime: 1000, Server: []byte("h/1"), TraceId: []byte{0xab, 0xcd}, Code: 14,
	Labels: []*Label{{Name: []byte("n"), Value: []byte("42")}}, NotStarted: true,
	Journal: &Journal{Seed: []byte{5}, Caller: []byte{6}, Steps: []*Step{
		{Name: []byte("s"), State: Step_STATE_SUCCEEDED, Once: true, Code: 9, Sealed: []byte{7}, ForeignKey: true},
	}},
}

func TestGoldenFormat2(t *testing.T) {
	claim := Record{State: Claimed, Fingerprint: fingerprint, Details: goldenDetails.Encode(), Owner: Owner{1, 2, 3}, Revision: 7, Retention: time.Second}
	if got := claim.Encode(); !bytes.Equal(got, unhex(t, goldenClaim2)) {
		t.Errorf("the claim is encoded as %x", got)
	}
	for text, status := range map[string]Status{goldenClaim2: StatusUnfinished, goldenFailure2: StatusFailed} {
		stored := Read(store.Entry{Value: unhex(t, text), TTL: time.Second})
		if details, err := stored.ReadDetails(); err != nil || stored.Status != status || !proto.Equal(details, goldenDetails) {
			t.Errorf("a record that is %s reads as %s with %v, %v", status, stored.Status, details, err)
		}
	}
	failure := unhex(t, goldenFailure2)
	if answer, err := open(&identity, failure); err != nil || string(answer) != "an answer" {
		t.Errorf("opened %q, %v", answer, err)
	}
	if _, err := open(&identity, bytes.Replace(failure, []byte("42"), []byte("43"), 1)); err == nil {
		t.Error("a changed label went unnoticed")
	}
}

func TestUnknownDetailsAreSkippedAndKept(t *testing.T) {
	stored := Read(store.Entry{Value: unhex(t, goldenFromLater), TTL: time.Second})
	details, err := stored.ReadDetails()
	if err != nil || stored.Status != StatusAbandoned || string(details.GetMethod()) != "/a/b" || !bytes.Equal(details.Encode(), stored.Details) {
		t.Errorf("the record is %s with %v, %v", stored.Status, details, err)
	}
}

func TestADamagedFormat2ClaimIsUnreadable(t *testing.T) {
	claim := unhex(t, goldenClaim2)
	damaged := [][]byte{append([]byte{3}, claim[1:]...), bytes.Replace(claim, []byte{0x42, 0x16}, []byte{0x42, 0x7f}, 1)}
	for size := range len(claim) {
		damaged = append(damaged, claim[:size])
	}
	for _, value := range damaged {
		if status := Read(store.Entry{Value: value, TTL: time.Second}).Status; status != StatusUnreadable {
			t.Errorf("%x reads as %s", value, status)
		}
	}
}

func TestNewDetailsAreEncodedAsTheirMessageIs(t *testing.T) {
	rest := proto.CloneOf(goldenDetails)
	rest.Method, rest.StartTime, rest.Server, rest.TraceId = nil, 0, nil, nil
	if got := NewDetails("/a/b", time.UnixMilli(1000), []byte("h/1"), []byte{0xab, 0xcd}, rest); !bytes.Equal(got, unhex(t, goldenDetailBytes)) {
		t.Errorf("got %x", got)
	}
	least := &Details{Method: []byte("/a/b"), StartTime: 1000, Server: []byte("h/1")}
	if got := NewDetails("/a/b", time.UnixMilli(1000), []byte("h/1"), nil, nil); !bytes.Equal(got, least.Encode()) {
		t.Errorf("with nothing optional, got %x", got)
	}
}
