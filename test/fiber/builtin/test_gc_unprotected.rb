# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerGCUnprotected < BuiltinSchedulerTest
  def test_a_parked_fibers_io_is_remembered_in_its_place_and_then_let_go
    assert_program(<<~RUBY, %w[true 100 true])
      kind = Class.new(File)
      gate = Thread::Queue.new
      intact = 0
      4.times { GC.start }
      before = GC.stat(:remembered_wb_unprotected_objects)
      100.times { Fiber.schedule { intact += 1 if [kind.new(File::NULL), gate.pop].first.read == "" } }
      4.times { GC.start(full_mark: false) }
      GC.verify_internal_consistency
      p GC.stat(:remembered_wb_unprotected_objects) - before >= 100
      gate.close
      scheduler.run
      GC.start
      p intact, ObjectSpace.each_object(kind).count < 10
    RUBY
  end
end
