package guard

import (
	"bytes"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/lease"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/record/answer"
	"github.com/idempotency/idempotency/internal/wire"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// replay answers a duplicate from the record of the call that finished.
func (c *Call) replay(r *record.Record) Result {
	p := c.Policy
	duplicate := Result{Outcome: event.Duplicate, Err: p.Duplicate}
	if len(r.Sealed) == 0 || r.State == record.Succeeded && !c.wantsResponse() {
		return duplicate
	}
	stored, err := c.open(r)
	if err != nil {
		return c.refuse(lease.ErrUnreadable)
	}
	if private := stored.GetPrivateTo(); private != nil && !bytes.Equal(private, c.Target.Identity.Caller(c.Target.Scope)) {
		stored = &answer.Stored{Code: stored.GetCode(), Message: []byte("another caller's call with this idempotency key failed")}
	}
	if stored.Failed() {
		return Result{Outcome: event.FailureReplayed, Err: wire.WithEffect(status.Convert(stored.Err()), wire.Kept).Err(), Replayed: stored, Kept: true}
	}
	if stored.GetWithheld() {
		return duplicate
	}
	response := p.NewResponse(stored.GetResponseType())
	if response == nil || proto.Unmarshal(stored.GetResponse(), response) != nil {
		return duplicate
	}
	return Result{Outcome: event.Replayed, Response: response, Replayed: stored}
}

func (c *Call) wantsResponse() bool {
	return c.Policy.Replay == pb.Replay_REPLAY_ALWAYS || c.Policy.Replay == pb.Replay_REPLAY_ON_REQUEST && c.wantsReplay
}

func (c *Call) open(r *record.Record) (*answer.Stored, error) {
	plain, err := r.Open(&c.Target.Identity)
	if err != nil {
		return nil, err
	}
	return answer.Decode(plain, r.State == record.Failed)
}
