// Package policy compiles a method's annotations into what its calls follow.
package policy

import (
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/idempotency/idempotency/internal/fingerprint"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// Policy is one method's rules, with every default filled in.
type Policy struct {
	Method string
	// Request and Response are nil where the type is not known.
	Request, Response protoreflect.MessageDescriptor
	// Err says why the rules cannot work.
	Err error
	// Never is set for a method that is not guarded whatever a call carries.
	Never bool
	// Declared is set for a method that is guarded whatever a call carries.
	Declared  bool
	Streaming bool

	Namespace        string // the method's name or its prefix
	Duplicate        error  // the AlreadyExists answer
	Shared           bool
	MissingKey       pb.MissingKey
	Replay           pb.Replay
	OnError          pb.OnError
	TakeOver         bool
	RunWhenStoreDown bool
	Token            bool
	Transactional    bool
	MaxResponseBytes int

	Retention, DigestWindow, TokenLifetime time.Duration
	Wait, Lease, Grace                     time.Duration

	Fields
	Plan *fingerprint.Plan

	responseType atomic.Pointer[protoreflect.MessageType]
}

// Source is all that a policy is compiled from.
type Source struct {
	Method string
	// Descriptor and Request may be nil.
	Descriptor protoreflect.MethodDescriptor
	Request    protoreflect.MessageDescriptor
	Config
}

// Config is what Go code says about one method.
type Config struct {
	// Rules, if not nil, override the annotation field by field.
	Rules *pb.MethodRules
	// OwnKeys is set when a function supplies the keys, in place of key fields.
	OwnKeys bool
}

// ErrStreaming is the fault of a streaming method with rules.
var ErrStreaming = errors.New("a streaming method cannot be guarded; remove its rules or mark it disabled")

var planner = fingerprint.Planner{Ignored: func(fd protoreflect.FieldDescriptor) bool {
	rules, _ := fieldRules(fd)
	return rules.GetIgnore()
}}

// Compile never fails: a policy that cannot work carries its Err.
func Compile(src Source) *Policy {
	p := &Policy{Method: src.Method, Request: src.Request}
	if err := p.compile(src); err != nil {
		p.Err, p.Declared = fmt.Errorf("%s: %w", src.Method, err), true
	}
	return p
}

func (p *Policy) compile(src Source) error {
	var options descriptorpb.MethodOptions
	if md := src.Descriptor; md != nil {
		p.Request, p.Response = cmp.Or(p.Request, md.Input()), md.Output()
		p.Streaming = md.IsStreamingClient() || md.IsStreamingServer()
		if err := reparse(md.Options(), &options); err != nil {
			return err
		}
	}
	rules := Override(proto.GetExtension(&options, pb.E_Method).(*pb.MethodRules), src.Rules)
	if rules.GetDisabled() || rules == nil && options.GetIdempotencyLevel() == descriptorpb.MethodOptions_NO_SIDE_EFFECTS {
		p.Never = true
		return nil
	}
	if p.Request != nil {
		if err := p.Fields.compile(p.Request, src.OwnKeys); err != nil {
			return err
		}
		p.Plan = planner.Plan(p.Request)
	}
	p.Declared = rules != nil || len(p.Keys) > 0
	if p.Streaming && (p.Declared || len(p.Locks) > 0) {
		return ErrStreaming
	}
	return p.applyRules(rules)
}

// reparse copies options through their encoding. Those of a dynamic descriptor
// hold extensions as unknown fields or as foreign types.
func reparse(from, to proto.Message) error {
	encoded, err := proto.MarshalOptions{AllowPartial: true}.Marshal(from)
	if err == nil {
		err = proto.UnmarshalOptions{AllowPartial: true}.Unmarshal(encoded, to)
	}
	if err != nil {
		return fmt.Errorf("unreadable options: %w", err)
	}
	return nil
}

// Override sets the fields of configured in annotated. It replaces them whole:
// proto.Merge would mix two durations' parts.
func Override(annotated, configured *pb.MethodRules) *pb.MethodRules {
	if annotated == nil || configured == nil {
		return cmp.Or(annotated, configured)
	}
	configured.ProtoReflect().Range(func(fd protoreflect.FieldDescriptor, v protoreflect.Value) bool {
		annotated.ProtoReflect().Set(fd, v)
		return true
	})
	return annotated
}
