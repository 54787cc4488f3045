# frozen_string_literal: true

require "test/unit"
require "etc"
require "rbconfig/sizeof"
require "tmpdir"

class TestFiberStackGuard < Test::Unit::TestCase
  def test_reused_and_fresh_stacks_are_guarded
    assert_separately([], <<~RUBY, timeout: 60)
      nested = Array.new(100_000).inject([]) { |inner, _| [inner] }
      overflow = -> { Fiber.new { assert_raise(SystemStackError) { nested.hash } }.resume }
      overflow.call
      parked = Array.new(200) { Fiber.new { Fiber.yield }.tap(&:resume) }
      overflow.call
      parked.each(&:resume)
      overflow.call
    RUBY
  end

  def test_guards_take_no_mappings
    kernel = RUBY_PLATFORM.include?("linux") && Etc.uname[:release].scan(/\d+/).map(&:to_i)
    omit "needs Linux 6.13" unless kernel && (kernel <=> [6, 13]) >= 0 && RbConfig::SIZEOF["void*"] == 8
    assert_separately([], <<~RUBY)
      before = File.readlines("/proc/self/maps").size
      fibers = Array.new(2000) { Fiber.new { Fiber.yield }.tap(&:resume) }
      assert_operator File.readlines("/proc/self/maps").size - before, :<, fibers.size / 4
    RUBY
  end

  def test_stacks_are_guarded_where_madvise_only_claims_success
    omit "needs Linux" unless RUBY_PLATFORM.include?("linux")
    omit "a sanitizer must be loaded first" if RbConfig::CONFIG.values_at("CC", "CFLAGS", "configure_args").join.include?("sanitize=")
    Dir.mktmpdir do |dir|
      File.write("#{dir}/idle.c", "int madvise(void *start, unsigned long size, int advice) { return 0; }\n")
      omit "needs a C compiler" unless system("#{RbConfig::CONFIG["CC"]} -shared -fPIC -o idle.so idle.c", chdir: dir, err: File::NULL)
      preload = "#{dir}/idle.so #{ENV.fetch("LD_PRELOAD", nil)}"
      assert_separately([{ "LD_PRELOAD" => preload }], <<~RUBY)
        fibers = Array.new(500) { Fiber.new { Fiber.yield }.tap(&:resume) }
        assert_operator File.readlines("/proc/self/maps").grep(/ ---p /).size, :>=, fibers.size
      RUBY
    end
  end
end
