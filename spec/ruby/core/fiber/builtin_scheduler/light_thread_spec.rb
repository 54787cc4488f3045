# frozen_string_literal: true

require_relative "../../../spec_helper"

guard -> { defined?(Thread::Light) } do
  describe "Thread::Light.new" do
    it "returns a Thread that runs the block with the arguments" do
      thread = Thread::Light.new(1, 2) { |a, b| a + b }
      thread.should be_kind_of(Thread)
      thread.value.should == 3
    end

    it "makes the thread the block's Thread.current" do
      thread = Thread::Light.new { Thread.current }
      thread.value.should equal(thread)
    end

    it "raises ThreadError without a block" do
      -> { Thread::Light.new }.should raise_error(ThreadError)
    end

    it "leaves the block's error for #join to raise" do
      thread = Thread::Light.new do
        Thread.current.report_on_exception = false
        raise IOError
      end
      -> { thread.join }.should raise_error(IOError)
      thread.status.should be_nil
    end

    it "puts the thread in Thread.list and its creator's group while it lives" do
      gate = Thread::Queue.new
      thread = Thread::Light.new { gate.pop }
      Thread.list.should include(thread)
      Thread.current.group.list.should include(thread)
      gate.close
      thread.join
      Thread.list.should_not include(thread)
    end

    it "does not keep the program alive" do
      ruby_exe("Thread::Light.new { sleep }; print :done").should == "done"
    end
  end

  describe "Thread::Light.scheduler" do
    it "returns the scheduler of the light threads, which has a time slice" do
      Thread::Light.new { Fiber.scheduler }.value.should equal(Thread::Light.scheduler)
      Thread::Light.scheduler.time_slice.should be_close(0.005, TOLERANCE)
    end

    it "runs on a thread that is not in Thread.list" do
      Thread.list.should_not include(Thread::Light.scheduler.thread)
    end
  end
end
